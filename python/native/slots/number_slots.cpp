// The native tensor's operators. The commonest go straight to the core; the others, and every case
// that those do not settle, go to the op table under the name that torch.Tensor has for them.
#include <array>
#include <string>

#include "native/ops/arithmetic.h"
#include "native/slots/slots.h"
#include "native/tensor/convert.h"

namespace finegrad::python {
namespace {

// The members behind a slot, by the slot's id.
struct Operator {
  Member forward;
  Member reflected;
};
std::array<Operator, Py_nb_inplace_matrix_multiply + 1> operators;
std::array<Member, Py_GE + 1> comparisons;

// PyTorch's operators leave these operands to Python.
bool is_foreign(PyObject* object) {
  return object == Py_None || PyUnicode_Check(object) || is_list_or_tuple(object);
}

[[gnu::noinline]] PyObject* operate(int id, PyObject* left, PyObject* right) {
  if (is_foreign(left) || is_foreign(right)) Py_RETURN_NOTIMPLEMENTED;
  const Operator& op = operators[id];
  return is_native(left) || is_tensor(left) ? op.forward(left, right) : op.reflected(right, left);
}

template <int kId>
PyObject* unary(PyObject* self) {
  return operators[kId].forward(self);
}

template <int kId>
PyObject* binary(PyObject* left, PyObject* right) {
  return operate(kId, left, right);
}

template <int kId, Op kOp>
PyObject* arithmetic(PyObject* left, PyObject* right) {
  PyObject* result = attempt([&]() -> PyObject* {
    Operand other;
    if (const Tensor* x = live(left)) {
      return parse(right, other) ? wrap(combine(kOp, *x, other)) : nullptr;
    }
    const Tensor* y = live(right);
    if (y == nullptr || !parse(left, other.number)) return nullptr;
    return wrap(combine_reflected(kOp, *y, other));
  });
  return result != nullptr ? result : operate(kId, left, right);
}

template <int kId, Op kOp>
PyObject* arithmetic_in_place(PyObject* self, PyObject* right) {
  PyObject* result = attempt([&]() -> PyObject* {
    const Tensor* x = live(self);
    Operand other;
    if (x == nullptr || !parse(right, other)) return nullptr;
    combine_in_place(kOp, *x, other);
    return Py_NewRef(self);
  });
  return result != nullptr ? result : operate(kId, self, right);
}

template <PyObject* (*kSlot)(PyObject*, PyObject*)>
PyObject* without_modulus(PyObject* left, PyObject* right, PyObject* modulus) {
  if (modulus != Py_None) Py_RETURN_NOTIMPLEMENTED;
  return kSlot(left, right);
}

PyObject* compare(PyObject* self, PyObject* right, int relation) {
  PyObject* result = attempt([&]() -> PyObject* {
    const Tensor* x = live(self);
    Operand other;
    if (x == nullptr || !parse(right, other)) return nullptr;
    return wrap(combine(kRelations[relation], *x, other));
  });
  if (result != nullptr) return result;
  if (is_foreign(right)) Py_RETURN_NOTIMPLEMENTED;
  return comparisons[relation](self, right);
}

int truth(PyObject* self) {
  if (const Tensor* x = live(self);
      x != nullptr && x->dtype() == DType::Bool && x->numel() == 1 && !is_tracing()) {
    return x->storage().data[x->offset()] != std::byte{0} ? 1 : 0;
  }
  PyObject* result = attempt([&]() -> PyObject* {
    const Tensor* x = live(self);
    return x == nullptr ? nullptr : Py_NewRef(static_cast<bool>(*x) ? Py_True : Py_False);
  });
  if (result == nullptr) result = operators[Py_nb_bool].forward(self);
  if (result == nullptr) return -1;
  return nb::steal(result).is(Py_True) ? 1 : 0;
}

Member special(const std::string& name) { return Member::named(("__" + name + "__").c_str()); }

}  // namespace

void add_number_slots(Slots& slots) {
  const auto add = [&](int id, const std::string& name, auto* function) {
    operators[id].forward = special(name);
    slots.push_back(slot(id, function));
  };
  const auto add_reflected = [&](int id, const std::string& name, auto* function) {
    add(id, name, function);
    operators[id].reflected = special("r" + name);
  };
#define FINEGRAD_DIRECT(id, name, Enum)                              \
  add_reflected(Py_nb_##id, name, arithmetic<Py_nb_##id, Op::Enum>); \
  add(Py_nb_inplace_##id, "i" name, arithmetic_in_place<Py_nb_inplace_##id, Op::Enum>)
#define FINEGRAD_BY_TABLE(id, name)                    \
  add_reflected(Py_nb_##id, name, binary<Py_nb_##id>); \
  add(Py_nb_inplace_##id, "i" name, binary<Py_nb_inplace_##id>)
  FINEGRAD_DIRECT(add, "add", Add);
  FINEGRAD_DIRECT(subtract, "sub", Sub);
  FINEGRAD_DIRECT(multiply, "mul", Mul);
  FINEGRAD_DIRECT(true_divide, "truediv", Div);
  FINEGRAD_BY_TABLE(floor_divide, "floordiv");
  FINEGRAD_BY_TABLE(remainder, "mod");
  FINEGRAD_BY_TABLE(and, "and");
  FINEGRAD_BY_TABLE(or, "or");
  FINEGRAD_BY_TABLE(xor, "xor");
  FINEGRAD_BY_TABLE(lshift, "lshift");
  FINEGRAD_BY_TABLE(rshift, "rshift");
#undef FINEGRAD_DIRECT
#undef FINEGRAD_BY_TABLE
  add_reflected(Py_nb_matrix_multiply, "matmul", binary<Py_nb_matrix_multiply>);
  add_reflected(Py_nb_power, "pow", without_modulus<arithmetic<Py_nb_power, Op::Pow>>);
  add(Py_nb_inplace_power, "ipow", without_modulus<binary<Py_nb_inplace_power>>);
  add(Py_nb_negative, "neg", unary<Py_nb_negative>);
  add(Py_nb_positive, "pos", unary<Py_nb_positive>);
  add(Py_nb_absolute, "abs", unary<Py_nb_absolute>);
  add(Py_nb_invert, "invert", unary<Py_nb_invert>);
  add(Py_nb_int, "int", unary<Py_nb_int>);
  add(Py_nb_float, "float", unary<Py_nb_float>);
  add(Py_nb_index, "index", unary<Py_nb_index>);
  add(Py_nb_bool, "bool", truth);
  comparisons = {special("lt"), special("le"), special("eq"),
                 special("ne"), special("gt"), special("ge")};
  slots.push_back(slot(Py_tp_richcompare, compare));
}

}  // namespace finegrad::python
