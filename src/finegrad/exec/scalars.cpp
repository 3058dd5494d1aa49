#include <cstring>
#include <functional>

#include "finegrad/exec/steps.h"

namespace finegrad::exec {
namespace {

template <class T, class F>
void arithmetic(std::byte* out, const std::byte* x, const std::byte* y, F f) {
  *reinterpret_cast<T*>(out) = f(*reinterpret_cast<const T*>(x), *reinterpret_cast<const T*>(y));
}

}  // namespace

Outcome run_step(const plan::ScalarStep& step, const Memory& memory) {
  using Code = plan::ScalarOp::Code;
  std::byte* const* bases = memory.bases;
  for (const plan::ScalarOp& op : step.ops) {
    std::byte* out = bases[op.out.base] + op.out.bytes;
    const std::byte* x = bases[op.x.base] + op.x.bytes;
    const std::byte* y = bases[op.y.base] + op.y.bytes;
    // clang-format off
    switch (op.code) {
      case Code::Kernel: op.kernel(out, x, y, bases[op.z.base] + op.z.bytes, 1, 0); break;
      case Code::Move4: std::memmove(out, x, 4); break;
      case Code::Move8: std::memmove(out, x, 8); break;
      case Code::AddFloat: arithmetic<float>(out, x, y, std::plus()); break;
      case Code::SubFloat: arithmetic<float>(out, x, y, std::minus()); break;
      case Code::MulFloat: arithmetic<float>(out, x, y, std::multiplies()); break;
      case Code::DivFloat: arithmetic<float>(out, x, y, std::divides()); break;
      case Code::AddDouble: arithmetic<double>(out, x, y, std::plus()); break;
      case Code::SubDouble: arithmetic<double>(out, x, y, std::minus()); break;
      case Code::MulDouble: arithmetic<double>(out, x, y, std::multiplies()); break;
      case Code::DivDouble: arithmetic<double>(out, x, y, std::divides()); break;
    }
    // clang-format on
  }
  return Outcome::Done;
}

}  // namespace finegrad::exec
