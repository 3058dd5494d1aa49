#include "native/ops/arithmetic.h"

#include "finegrad/ops/compose.h"

namespace finegrad::python {

void check_operands(Op op, const Operand& x, const Operand& y) {
  const std::string_view name = info(op).name;
  if (op == Op::Sub) fail("sub: expected numbers, got bool; use ^, or ~ to invert a mask");
  if (is_floating(x.dtype()) || is_floating(y.dtype())) return;
  if (op == Op::Pow) {
    if (y.tensor != nullptr) return;
    const auto power = checked(name, y.number, result_type(*x.tensor, y.number)).as<int64_t>();
    return expect(power >= 0, name, "no negative power of integers", power);
  }
  if (x.tensor == nullptr) return check_divisor(op, x.number, *y.tensor);
  if (y.tensor == nullptr) return check_divisor(op, *x.tensor, y.number);
  check_divisor(op, *x.tensor, *y.tensor);
}

}  // namespace finegrad::python
