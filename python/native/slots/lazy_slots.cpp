// The types of lazy ints and floats. A slot computes in the trace if it can, and otherwise settles
// its operands and asks Python again.
#include "finegrad/ops/elementwise.h"
#include "native/slots/lazy_arithmetic.h"
#include "native/slots/slots.h"
#include "native/tensor/python_api.h"

namespace finegrad::python {
namespace {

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
    const Term answer = compare_terms(self, other, relation);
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

}  // namespace

void bind_lazy_numbers(nb::module_& module) {
  lazy_types = {make_type(true), make_type(false)};
  bind_lazy_calls(module);
}

}  // namespace finegrad::python
