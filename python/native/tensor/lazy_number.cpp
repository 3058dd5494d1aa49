#include "native/tensor/lazy_number.h"

#include <cmath>
#include <cstring>

#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/views.h"
#include "native/call/python_api.h"
#include "native/tensor/slots.h"

namespace finegrad::python {

std::array<PyTypeObject*, 2> lazy_types{};

// Larger than an int of 64 bits and than a float, and from the same allocator.
struct LazyNumber {
  PyObject ob_base;
  Tensor value;
  double bound;  // on an int's magnitude, in any replay
  LazyNumbers* scope;

  static LazyNumber& of(PyObject* object) { return *reinterpret_cast<LazyNumber*>(object); }

  static nb::object make(Tensor value, double bound) {
    nb::object object = own(PyType_GenericAlloc(lazy_types[is_floating(value.dtype()) ? 1 : 0], 0));
    LazyNumber& self = of(object.ptr());
    new (&self.value) Tensor(std::move(value));
    self.bound = bound;
    self.scope = LazyNumbers::current;
    self.scope->live_.insert(object.ptr());
    return object;
  }

  bool is_in_trace() const { return scope == LazyNumbers::current && scope->is_open(); }

  void end() {
    scope->live_.erase(&ob_base);
    value.~Tensor();
    Py_DECREF(Py_TYPE(&ob_base));
  }

  void become_real() {
    const nb::object real = nb::steal(to_python(Scalar::load(value.view().data(), value.dtype())));
    const auto size = nb::cast<size_t>(real.attr("__sizeof__")());
    end();
    auto* body = reinterpret_cast<std::byte*>(&ob_base + 1);
    std::memset(body, 0, sizeof(LazyNumber) - sizeof(PyObject));
    std::memcpy(body, real.ptr() + 1, size - sizeof(PyObject));
    Py_SET_TYPE(&ob_base, Py_TYPE(real.ptr()));
  }

  // It may be read while its trace is paused, or by another thread.
  void settle() {
    const Untraced restores_the_recorder;
    recorder = scope->recorder_;
    mark_site();
    observe(value);
    become_real();
  }
};
static_assert(sizeof(LazyNumber) >= sizeof(PyLongObject) + sizeof(int64_t));

namespace {

// Up to here an int is exact as a float, and sums and products of two are watched by their bounds.
constexpr double kExact = 9007199254740992.0;
// What an int that has left a tensor is checked to stay within, once it is used in arithmetic.
constexpr int64_t kSmall = int64_t{1} << 26;
constexpr double kUnknown = INFINITY;
constexpr int kDeepest = 8;
constexpr int64_t kLongestList = 1 << 16;
constexpr Op kRelations[] = {Op::Less,     Op::LessEqual, Op::Equal,
                             Op::NotEqual, Op::Greater,   Op::GreaterEqual};

struct Term {
  Tensor value;
  double bound = 0;
  bool is_fixed = false;
};

// Undefined unless int64 or float64 arithmetic on it is Python's.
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
  if (number.bound == kUnknown) {
    if (!((number.value <= kSmall) & (number.value >= -kSmall))) return {};
    number.bound = kSmall;
  }
  return {number.value, number.bound};
}

bool is_zero(const Term& term) {
  if (!term.is_fixed) return static_cast<bool>(term.value == 0);
  return Scalar::load(term.value.view().data(), term.value.dtype()).as<double>() == 0;
}

// Undefined where Python would raise, or its answer might not fit.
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

// A tensor takes the number as an operand, and a sequence as a count.
bool is_for_the_other(PyObject* left, PyObject* right, bool multiplies) {
  PyObject* other = is_lazy(left) ? right : left;
  const PySequenceMethods* sequence = Py_TYPE(other)->tp_as_sequence;
  return is_tensor(other) || (multiplies && sequence != nullptr && sequence->sq_repeat != nullptr);
}

template <auto kReal, class... Objects>
PyObject* by_value(Objects... objects) {
  return guarded([&] {
    ((is_lazy(objects) ? settle(objects) : void()), ...);
    return own(kReal(objects...));
  });
}

template <Op kOp, binaryfunc kReal>
PyObject* arithmetic(PyObject* left, PyObject* right) {
  if (is_for_the_other(left, right, kOp == Op::Mul)) Py_RETURN_NOTIMPLEMENTED;
  return guarded([&] {
    Term result = compute(kOp, left, right);
    if (!result.value.defined()) return own(by_value<kReal>(left, right));
    return LazyNumber::make(std::move(result.value), result.bound);
  });
}

template <Op kOp, unaryfunc kReal>
PyObject* sign_change(PyObject* self) {
  return guarded([&] {
    if (LazyNumber::of(self).is_in_trace()) mark_site();
    const Term x = term_of(self);
    return x.value.defined() ? LazyNumber::make(apply(kOp, x.value), x.bound)
                             : own(by_value<kReal>(self));
  });
}

// A replay checks the answer, and leaves the numbers free to change.
PyObject* compare(PyObject* self, PyObject* other, int relation) {
  if (is_tensor(other)) Py_RETURN_NOTIMPLEMENTED;
  return guarded([&]() -> nb::object {
    const Term answer = compute(kRelations[relation], self, other);
    if (answer.value.defined()) return nb::bool_(static_cast<bool>(answer.value));
    settle(self);
    return own(PyObject_RichCompare(self, other, relation));
  });
}

int truth(PyObject* self) {
  const nb::object answer = nb::steal(compare(self, Py_False, Py_NE));
  return answer ? PyObject_IsTrue(answer.ptr()) : -1;
}

PyObject* hash_object(PyObject* self) { return PyLong_FromSsize_t(PyObject_Hash(self)); }

Py_hash_t hash(PyObject* self) {
  const nb::object value = nb::steal(by_value<hash_object>(self));
  return value ? PyLong_AsSsize_t(value.ptr()) : -1;
}

bool asks_if_tensor_like() {
  PyFrameObject* frame = PyEval_GetFrame();
  if (frame == nullptr) return false;
  PyCodeObject* code = PyFrame_GetCode(frame);
  Py_DECREF(code);
  return PyUnicode_CompareWithASCIIString(code->co_name, "is_tensor_like") == 0;
}

// `isinstance` asks for `__class__`. PyTorch's parser takes an argument of any type that has a
// `__torch_function__`, but its Python must not take the number for a tensor.
PyObject* attribute(PyObject* self, PyObject* name) {
  if (PyUnicode_CompareWithASCIIString(name, "__class__") == 0) {
    return Py_NewRef(Py_TYPE(self) == lazy_types[0] ? &PyLong_Type : &PyFloat_Type);
  }
  if (PyUnicode_CompareWithASCIIString(name, "__torch_function__") == 0) {
    if (asks_if_tensor_like()) return PyObject_GenericGetAttr(self, name);
    return PyObject_GetAttr(reinterpret_cast<PyObject*>(native_tensor_type), name);
  }
  return by_value<PyObject_GetAttr>(self, name);
}

constexpr const char* kMethods[] = {"__ceil__", "__floor__", "__format__", "__round__",
                                    "__trunc__"};

template <size_t kIndex>
PyObject* method(PyObject* self, PyObject* arguments) {
  return guarded([&] {
    settle(self);
    return own(PyObject_Call(nb::getattr(self, kMethods[kIndex]).ptr(), arguments, nullptr));
  });
}

void deallocate(PyObject* self) {
  LazyNumber::of(self).end();
  PyObject_Free(self);
}

PyTypeObject* make_type(bool is_whole) {
  static auto methods = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{PyMethodDef{kMethods[kIndex], method<kIndex>, METH_VARARGS, nullptr}...,
                      PyMethodDef{}};
  }(std::make_index_sequence<std::size(kMethods)>());
  using Object = PyObject*;
  Slots slots = {slot(Py_nb_add, arithmetic<Op::Add, PyNumber_Add>),
                 slot(Py_nb_subtract, arithmetic<Op::Sub, PyNumber_Subtract>),
                 slot(Py_nb_multiply, arithmetic<Op::Mul, PyNumber_Multiply>),
                 slot(Py_nb_true_divide, arithmetic<Op::Div, PyNumber_TrueDivide>),
                 slot(Py_nb_floor_divide, arithmetic<Op::FloorDivide, PyNumber_FloorDivide>),
                 slot(Py_nb_remainder, arithmetic<Op::Remainder, PyNumber_Remainder>),
                 slot(Py_nb_negative, sign_change<Op::Neg, PyNumber_Negative>),
                 slot(Py_nb_absolute, sign_change<Op::Abs, PyNumber_Absolute>),
                 slot(Py_nb_bool, truth),
                 slot(Py_tp_richcompare, compare),
                 slot(Py_nb_power, by_value<PyNumber_Power, Object, Object, Object>),
                 slot(Py_nb_divmod, by_value<PyNumber_Divmod, Object, Object>),
                 slot(Py_nb_lshift, by_value<PyNumber_Lshift, Object, Object>),
                 slot(Py_nb_rshift, by_value<PyNumber_Rshift, Object, Object>),
                 slot(Py_nb_and, by_value<PyNumber_And, Object, Object>),
                 slot(Py_nb_or, by_value<PyNumber_Or, Object, Object>),
                 slot(Py_nb_xor, by_value<PyNumber_Xor, Object, Object>),
                 slot(Py_nb_positive, by_value<PyNumber_Positive, Object>),
                 slot(Py_nb_invert, by_value<PyNumber_Invert, Object>),
                 slot(Py_nb_int, by_value<PyNumber_Long, Object>),
                 slot(Py_nb_float, by_value<PyNumber_Float, Object>),
                 slot(Py_tp_repr, by_value<PyObject_Repr, Object>),
                 slot(Py_tp_hash, hash),
                 slot(Py_tp_getattro, attribute),
                 slot(Py_tp_dealloc, deallocate),
                 {Py_tp_methods, methods.data()}};
  if (is_whole) slots.push_back(slot(Py_nb_index, by_value<PyNumber_Index, Object>));
  slots.push_back({});
  PyType_Spec spec = {is_whole ? "finegrad._native.int" : "finegrad._native.float",
                      sizeof(LazyNumber), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                      slots.data()};
  return as_type(own(PyType_FromSpec(&spec)).release());
}

// A comparison that only `choose` will see, so that one of lazy numbers may be a tensor.
nb::object relate(nb::handle left, nb::handle right, int relation) {
  if (is_lazy(left.ptr()) || is_lazy(right.ptr())) {
    Term answer = compute(kRelations[relation], left.ptr(), right.ptr());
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

nb::object nested(const Tensor& values) {
  if (values.rank() == 0)
    return LazyNumber::make(values, is_floating(values.dtype()) ? 0 : kUnknown);
  nb::list list;
  for (const Tensor& part : unbind(values)) list.append(nested(part));
  return list;
}

void settle_within(PyObject* object, int depth) {
  if (is_lazy(object)) return LazyNumber::of(object).settle();
  if (depth == 0) return;
  if (PySlice_Check(object)) {
    const auto* slice = reinterpret_cast<PySliceObject*>(object);
    for (PyObject* part : {slice->start, slice->stop, slice->step}) settle_within(part, 0);
  } else if (is_list_or_tuple(object)) {
    for (PyObject* item : items_of(object)) settle_within(item, depth - 1);
  }
}

}  // namespace

LazyNumbers::LazyNumbers() : outer_(std::exchange(current, this)) {}

LazyNumbers::~LazyNumbers() {
  const nb::error_scope pending;
  while (!live_.empty()) LazyNumber::of(*live_.begin()).become_real();
  current = outer_;
}

void LazyNumbers::stop() {
  if (current == nullptr) return;
  current->stopped_ = true;
  while (!current->live_.empty()) LazyNumber::of(*current->live_.begin()).settle();
}

const Tensor& lazy_value(PyObject* number) { return LazyNumber::of(number).value; }

nb::object number_from(const Tensor& x) {
  nb::object lazy =
      LazyNumbers::may_be_made() && x.numel() == 1 ? lazy_list(squeeze(detach(x))) : nb::object();
  return lazy ? lazy : nb::steal(to_python(x.scalar()));
}

nb::object lazy_list(const Tensor& x) {
  if (!LazyNumbers::may_be_made() || x.dtype() == DType::Bool || x.numel() > kLongestList)
    return {};
  const DType dtype = is_floating(x.dtype()) ? DType::Float64 : DType::Int64;
  return nested(x.dtype() == dtype ? clone(detach(x)) : to(detach(x), dtype));
}

void settle(PyObject* object) {
  if (is_lazy(object) || LazyNumbers::exist()) settle_within(object, kDeepest);
}

void bind_lazy_numbers(nb::module_& module) {
  lazy_types = {make_type(true), make_type(false)};
  module.def("choose", choose, nb::arg().none(), nb::arg(), nb::arg());
  module.def("relate", relate, nb::arg().none(), nb::arg().none(), nb::arg());
  module.def("convert", convert, nb::arg().none(), nb::arg().none());
}

}  // namespace finegrad::python
