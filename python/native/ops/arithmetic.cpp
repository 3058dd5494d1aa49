#include "native/ops/arithmetic.h"

#include "finegrad/ops/compose.h"

namespace finegrad::python {

void check_operands(Op op, const Operand& x, const Operand& y) {
  const std::string_view name = info(op).name;
  if (op == Op::Sub) fail("sub: expected numbers, got bool; use ^, or ~ to invert a mask");
  if (is_floating(x.dtype()) || is_floating(y.dtype())) return;
  if (y.tensor != nullptr) {
    if (op == Op::Pow) return;
    const DType dtype =
        x.tensor != nullptr ? result_type(*x.tensor, *y.tensor) : result_type(*y.tensor, x.number);
    return expect(static_cast<bool>(all(to(*y.tensor, dtype))), name, "a divisor", "zero");
  }
  const auto value = checked(name, y.number, result_type(*x.tensor, y.number)).as<int64_t>();
  if (op == Op::Pow) return expect(value >= 0, name, "no negative power of integers", value);
  expect(value != 0, name, "a divisor", "zero");
}

}  // namespace finegrad::python
