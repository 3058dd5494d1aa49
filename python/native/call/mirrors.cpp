#include "native/call/mirrors.h"

#include <algorithm>

#include "finegrad/ops/record.h"
#include "finegrad/ops/views.h"
#include "finegrad/ops/write.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/observer.h"

namespace finegrad::python {
namespace {

struct MirroredLeaf final : Mirrored, Successor {};

std::vector<Mirror*>& mirrors_of(Storage& storage) {
  return dynamic_cast<Mirrored&>(*storage.lender).mirrors;
}

}  // namespace

Tensor make_mirrored_leaf(const Tensor& x, std::shared_ptr<Leaf> leaf) {
  Tensor made = make_leaf(x, std::move(leaf));
  if (std::unique_ptr<Lender>& lender = x.storage().lender;
      dynamic_cast<Mirrored*>(lender.get()) == nullptr) {
    auto mirrored = std::make_unique<MirroredLeaf>();
    mirrored->earlier = std::move(lender);
    lender = std::move(mirrored);
  }
  if (&made.storage() != &x.storage())
    made.storage().lender = std::make_unique<Mirror>(detach(x), made);
  return made;
}

Mirror::Mirror(Tensor from, const Tensor& to)
    : original(std::move(from)), copy(&to.storage()), layout(to.layout()) {
  mirrors_of(original.storage()).push_back(this);
}

Mirror::~Mirror() { std::erase(mirrors_of(original.storage()), this); }

void Mirror::before_write(Root& /*root*/, bool /*recorded*/) {
  fail("in-place write: expected a tensor whose elements do not overlap, got an expanded one that ",
       "requires a gradient; clone it first");
}

// A step in the copy is some steps along each of its dimensions, as long as none runs over.
std::optional<Tensor> Mirror::in_original(const Tensor& view) const {
  Dims reach = layout->sizes;
  const auto translate = [&](int64_t step, int64_t count) {
    int64_t moved = 0;
    for (int dim = 0; dim < reach.size(); ++dim) {
      const int64_t size = layout->sizes[dim];
      const int64_t steps = step / layout->strides[dim] % size;
      reach[dim] -= steps * count;
      moved += steps * original.strides()[dim];
    }
    return moved;
  };
  const int64_t offset = original.offset() + translate(view.offset(), 1);
  Dims strides = view.strides();
  for (int dim = 0; dim < view.rank(); ++dim)
    strides[dim] = translate(strides[dim], view.shape()[dim] - 1);
  if (std::ranges::any_of(reach, [](int64_t left) { return left <= 0; })) return std::nullopt;
  return Tensor(Ref(&original.root()), Layout(view.shape(), strides), offset);
}

void Mirrored::after_write(Root& root, bool recorded) {
  Dated::after_write(root, recorded);
  refresh();
}

void Mirrored::refresh() const {
  // A copy may be alive only through the ops that saved it, and die here.
  for (size_t i = mirrors.size(); i > 0; i = std::min(i - 1, mirrors.size())) {
    const Mirror& mirror = *mirrors[i - 1];
    const Ref<Storage> copy(mirror.copy);
    protect_saved(*copy);
    run_copy({copy.get(), mirror.layout.get(), 0}, mirror.original.view());
  }
}

}  // namespace finegrad::python
