// Python's arithmetic, choices and conversions as ops of a trace, with checks wherever Python would
// raise or leave 64 bits.
#include "native/slots/lazy_arithmetic.h"

#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/views.h"
#include "native/ops/arithmetic.h"
#include "native/tensor/python_api.h"

namespace finegrad::python {
namespace {

// Up to here an int is exact as a float, and sums and products of two are watched by their bounds.
constexpr double kExact = 9007199254740992.0;
// What an int that has left a tensor is checked to stay within, once it is used in arithmetic.
constexpr int64_t kSmall = int64_t{1} << 26;

bool is_zero(const Term& term) {
  if (!term.is_fixed) return static_cast<bool>(term.value == 0);
  return Scalar::load(term.value.view().data(), term.value.dtype()).as<double>() == 0;
}

// A comparison that only `choose` will see, so that one of lazy numbers may be a tensor.
nb::object relate(nb::handle left, nb::handle right, int relation) {
  if (is_lazy(left.ptr()) || is_lazy(right.ptr())) {
    Term answer = compare_terms(left.ptr(), right.ptr(), relation);
    if (answer.value.defined()) return wrapped(std::move(answer.value));
  }
  return own(PyObject_RichCompare(left.ptr(), right.ptr(), relation));
}

// The one element of a tensor or a lazy number, where a lazy number may be made of it; else null.
const Tensor* element_in(nb::handle object) {
  if (!LazyNumbers::may_be_made()) return nullptr;
  const Tensor* x = is_lazy(object.ptr()) ? &lazy_value(object.ptr()) : tensor_of(object.ptr());
  return x != nullptr && x->numel() == 1 ? x : nullptr;
}

// `yes if condition else no`, for two ints or two floats.
nb::object choose(nb::handle condition, nb::handle yes, nb::handle no) {
  if (const Tensor* test = element_in(condition)) {
    mark_site();
    const Tensor holds = to(squeeze(detach(*test)), DType::Bool);
    const Term taken = term_of(yes.ptr());
    const Term other = term_of(no.ptr());
    if (taken.value.defined() && other.value.defined()) {
      return LazyNumber::make(where(holds, taken.value, other.value),
                              std::max(taken.bound, other.bound));
    }
  }
  return nb::borrow(is_true(condition) ? yes : no);
}

// `kind(object)`, where `kind` is whatever the name `int` or `float` stands for.
nb::object convert(nb::handle kind, nb::handle object) {
  const bool to_float = as_type(kind) == &PyFloat_Type;
  const Tensor* x = to_float || as_type(kind) == &PyLong_Type ? element_in(object) : nullptr;
  if (x == nullptr) return kind(object);
  mark_site();
  const Tensor element = detach(*x);
  // Python refuses to make an int of NaN or infinity.
  if (!to_float && is_floating(x->dtype()) && !(abs(element) < kExact)) return kind(object);
  return number_from(to(element, to_float ? DType::Float64 : DType::Int64));
}

}  // namespace

Term term_of(PyObject* object) {
  if (PyFloat_CheckExact(object)) {
    return {constant(PyFloat_AS_DOUBLE(object), DType::Float64), 0, true};
  }
  if (int64_t value = 0; (PyLong_CheckExact(object) || PyBool_Check(object)) &&
                         parse_long(object, value) &&
                         std::abs(static_cast<double>(value)) < kExact) {
    return {constant(value, DType::Int64), std::abs(static_cast<double>(value)), true};
  }
  if (!is_lazy(object)) return {};
  LazyNumber& number = LazyNumber::of(object);
  if (!number.is_in_trace()) return {};
  if (number.bound == LazyNumber::kUnknown) {
    if (!((number.value <= kSmall) & (number.value >= -kSmall))) return {};
    number.bound = kSmall;
  }
  return {number.value, number.bound};
}

Term compute(Op op, PyObject* left, PyObject* right) {
  const bool is_usable = (!is_lazy(left) || LazyNumber::of(left).is_in_trace()) &&
                         (!is_lazy(right) || LazyNumber::of(right).is_in_trace());
  if (!is_usable) return {};
  mark_site();
  const Term x = term_of(left);
  const Term y = term_of(right);
  if (!x.value.defined() || !y.value.defined()) return {};
  const bool is_whole = !is_floating(x.value.dtype()) && !is_floating(y.value.dtype());
  const bool floors = op == Op::FloorDivide || op == Op::Remainder;
  if ((floors && !is_whole) || ((floors || op == Op::Div) && is_zero(y))) return {};
  if (!is_whole || op == Op::Div) {
    return {apply(op, to(x.value, DType::Float64), to(y.value, DType::Float64))};
  }
  const double bound = op == Op::Mul ? x.bound * y.bound
                       : floors      ? std::max(x.bound, y.bound)
                                     : x.bound + y.bound;
  if (bound < kExact || info(op).domain == Domain::Test)
    return {apply(op, x.value, y.value), bound};
  const Tensor estimate = apply(op, to(x.value, DType::Float64), to(y.value, DType::Float64));
  return abs(estimate) <= kSmall ? Term{apply(op, x.value, y.value), kSmall} : Term();
}

Term compare_terms(PyObject* left, PyObject* right, int relation) {
  return compute(kRelations[relation], left, right);
}

void bind_lazy_calls(nb::module_& module) {
  module.def("choose", choose, nb::arg().none(), nb::arg(), nb::arg());
  module.def("relate", relate, nb::arg().none(), nb::arg().none(), nb::arg());
  module.def("convert", convert, nb::arg().none(), nb::arg().none());
}

}  // namespace finegrad::python
