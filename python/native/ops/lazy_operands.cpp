#include "native/ops/lazy_operands.h"

#include "finegrad/ops/elementwise.h"
#include "native/ops/data.h"
#include "native/ops/native_op.h"
#include "native/tensor/lazy_number.h"
#include "native/tensor/python_api.h"

namespace finegrad::python {
namespace {

bool is_lazy_int(PyObject* object) { return Py_TYPE(object) == lazy_types[0]; }

// A list or a tuple with `f` of each item; anything else is itself an item.
template <class F>
nb::object map_items(PyObject* object, int depth, const F& f) {
  if (depth == 0 || !(PyList_CheckExact(object) || PyTuple_CheckExact(object))) return f(object);
  nb::list items;
  for (PyObject* item : items_of(object)) items.append(map_items(item, depth - 1, f));
  return PyTuple_CheckExact(object) ? nb::object(nb::tuple(items)) : items;
}

bool is_plain_number(PyObject* object, int depth) {
  if (!is_list_or_tuple(object))
    return is_lazy(object) || PyFloat_CheckExact(object) || PyLong_CheckExact(object);
  return depth > 0 && std::ranges::all_of(items_of(object), [&](PyObject* item) {
           return is_plain_number(item, depth - 1);
         });
}

// Other items would bear on the dtype, and other dtypes have conversions that can fail.
nb::object lift_data(PyObject* data, PyObject* dtype) {
  std::optional<DType> given;
  if (!is_plain_number(data, kMaxRank) || (dtype != nullptr && !parse(dtype, given))) {
    return nb::borrow(data);
  }
  return map_items(data, kMaxRank, [&](PyObject* item) {
    if (!is_lazy(item)) return nb::borrow(item);
    const Tensor& value = lazy_value(item);
    const DType kind = given.value_or(is_lazy_int(item) ? DType::Int64 : modes.default_float);
    return is_floating(kind) || kind == value.dtype() ? wrapped(to(value, kind)) : nb::borrow(item);
  });
}

nb::object lift_index(PyObject* index) {
  if (is_lazy_int(index)) return wrapped(lazy_value(index));
  if (!PyList_CheckExact(index) || Py_SIZE(index) == 0 ||
      !std::ranges::all_of(items_of(index), is_lazy_int)) {
    return nb::borrow(index);
  }
  return wrapped(tensor_from_data(lift_data(index, nullptr).ptr(), std::nullopt));
}

nb::object lift_key(PyObject* key) {
  return map_items(key, PyTuple_CheckExact(key) ? 1 : 0, lift_index);
}

}  // namespace

LazyOperands::LazyOperands(const NativeOp* op, const Arguments& arguments)
    : values_(all_of(arguments).begin(), all_of(arguments).end()),
      count_(arguments.count),
      keywords_(arguments.keywords) {
  if (op != nullptr && LazyNumbers::may_be_made()) {
    mark_site();
    if (op->name == "__getitem__" && values_.size() == 2) {
      replace(1, lift_key(values_[1]));
    } else if (op->name == "__setitem__" && values_.size() == 3) {
      replace(1, lift_key(values_[1]));
      lift_value();
    } else if (op->name == "tensor" && count_ == 1) {
      replace(0, lift_data(values_[0], argument(arguments, 1, "dtype")));
    } else if (count_ == 2 && keywords_ == nullptr && op->is_arithmetic) {
      lift_operand();
    }
  }
  for (PyObject* value : values_) settle(value);
}

void LazyOperands::replace(size_t position, nb::object value) {
  values_[position] = made_.emplace_back(std::move(value)).ptr();
}

// An int32 operand could not hold every int.
void LazyOperands::lift_operand() {
  const size_t at = is_lazy(values_[1]) ? 1 : 0;
  const Tensor* x = is_lazy(values_[at]) ? peek(values_[1 - at]) : nullptr;
  if (x == nullptr) return;
  const DType dtype = result_type(*x, is_lazy_int(values_[at]) ? Scalar(0) : Scalar(0.0));
  if (dtype != DType::Int32) replace(at, wrapped(to(lazy_value(values_[at]), dtype)));
}

// PyTorch refuses to store a number that the dtype cannot hold.
void LazyOperands::lift_value() {
  const Tensor* x = is_lazy(values_[2]) ? peek(values_[0]) : nullptr;
  if (x == nullptr) return;
  const Tensor& value = lazy_value(values_[2]);
  if (!is_floating(x->dtype()) && x->dtype() != value.dtype()) return;
  Tensor stored = to(value, x->dtype());
  const bool is_narrowed = is_floating(value.dtype()) && x->dtype() != value.dtype();
  if (!is_narrowed || isinf(stored) == isinf(value)) replace(2, wrapped(std::move(stored)));
}

}  // namespace finegrad::python
