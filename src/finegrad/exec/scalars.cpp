// The interpreter of ops on single numbers.
#include <cstring>

#include "finegrad/exec/steps.h"

namespace finegrad::exec {
namespace {

using plan::ScalarOp;
using Action = ScalarOp::Action;
using enum ScalarOp::Role;

[[gnu::always_inline]] inline std::byte* address(const ScalarOp& op, ScalarOp::Role role,
                                                 std::byte* const* bases) {
  return bases[op.bases[role]] + op.bytes[role];
}

// Move and Where also carry integers, as the bits of a `T`.
template <Action kAction, ScalarOp::Role kHeld, class T>
[[gnu::always_inline]] inline void perform(const ScalarOp& op, std::byte* const* bases, T& held) {
  const auto read = [&](ScalarOp::Role role) __attribute__((always_inline)) {
    T value = held;
    if (role != kHeld) std::memcpy(&value, address(op, role, bases), sizeof(T));
    return value;
  };
  if constexpr (kAction == Action::Move) held = read(kX);
  if constexpr (kAction == Action::Neg) held = -read(kX);
  if constexpr (kAction == Action::Add) held = read(kX) + read(kY);
  if constexpr (kAction == Action::Sub) held = read(kX) - read(kY);
  if constexpr (kAction == Action::Mul) held = read(kX) * read(kY);
  if constexpr (kAction == Action::Div) held = read(kX) / read(kY);
  if constexpr (kAction == Action::AddProduct) held = read(kZ) + read(kX) * read(kY);
  if constexpr (kAction == Action::SubProduct) held = read(kZ) - read(kX) * read(kY);
  if constexpr (kAction == Action::Where) {
    held = *address(op, kZ, bases) != std::byte{0} ? read(kX) : read(kY);
  }
  const T result = held;
  std::memcpy(address(op, kOut, bases), &result, sizeof(T));
}

}  // namespace

#define FINEGRAD_CASE(action, held)                              \
  case ScalarOp::code_of(Action::action, false, ScalarOp::held): \
    perform<Action::action, ScalarOp::held>(op, bases, narrow);  \
    break;                                                       \
  case ScalarOp::code_of(Action::action, true, ScalarOp::held):  \
    perform<Action::action, ScalarOp::held>(op, bases, wide);    \
    break;
#define FINEGRAD_CASES_X(action) FINEGRAD_CASE(action, kOut) FINEGRAD_CASE(action, kX)
#define FINEGRAD_CASES_XY(action) FINEGRAD_CASES_X(action) FINEGRAD_CASE(action, kY)
#define FINEGRAD_CASES_XYZ(action) FINEGRAD_CASES_XY(action) FINEGRAD_CASE(action, kZ)

Outcome run_step(const plan::ScalarStep& step, const Memory& memory) {
  std::byte* const* bases = memory.bases;
  float narrow = 0;
  double wide = 0;
  for (const ScalarOp& op :
       std::span(memory.program.scalar_ops).subspan(step.begin, step.end - step.begin)) {
    switch (op.code) {
      FINEGRAD_CASES_X(Move)
      FINEGRAD_CASES_X(Neg)
      FINEGRAD_CASES_XY(Add)
      FINEGRAD_CASES_XY(Sub)
      FINEGRAD_CASES_XY(Mul)
      FINEGRAD_CASES_XY(Div)
      FINEGRAD_CASES_XYZ(AddProduct)
      FINEGRAD_CASES_XYZ(SubProduct)
      FINEGRAD_CASES_XY(Where)
      default:
        kernels::map_kernel(op.op, op.to, op.from)(address(op, kOut, bases), address(op, kX, bases),
                                                   address(op, kY, bases), address(op, kZ, bases),
                                                   1, 0);
        // Nothing is held after a kernel, so neither register need outlive the call.
        narrow = 0;
        wide = 0;
    }
  }
  return Outcome::Done;
}

}  // namespace finegrad::exec
