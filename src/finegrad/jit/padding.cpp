#include "finegrad/jit/padding.h"

#include <algorithm>

#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/reduce.h"

namespace finegrad {
namespace {

constinit thread_local Padding* innermost = nullptr;

}  // namespace

Padding::Padding(bool allowed) : outer_(std::exchange(innermost, this)), allowed_(allowed) {}

Padding::~Padding() { innermost = outer_; }

bool Padding::request() {
  if (innermost == nullptr || !innermost->allowed_) return false;
  return innermost->used_ = true;
}

bool Padding::left_no_mark(std::span<const Tensor> gradients) const {
  return !used_ || std::ranges::all_of(gradients, [](const Tensor& gradient) {
    return !gradient.defined() || gradient.numel() == 0 ||
           static_cast<bool>(sum(abs(gradient)) > 0);
  });
}

}  // namespace finegrad
