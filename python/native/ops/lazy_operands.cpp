#include "native/ops/lazy_operands.h"

#include "finegrad/ops/elementwise.h"
#include "native/call/python_api.h"
#include "native/ops/native_op.h"
#include "native/tensor/lazy_number.h"

namespace finegrad::python {
namespace {

constexpr std::string_view kArithmetic[] = {"add", "sub", "mul", "div", "truediv", "eq",
                                            "ne",  "lt",  "le",  "gt",  "ge"};

// Under any of its spellings: `mul`, `mul_`, `__mul__`, `__rmul__`, `__imul__`.
bool is_arithmetic(std::string_view name) {
  if (name.starts_with("__")) name.remove_prefix(name[2] == 'r' || name[2] == 'i' ? 3 : 2);
  return std::ranges::count(kArithmetic, name.substr(0, name.find('_'))) != 0 &&
         name.find_first_not_of('_', name.find('_')) == std::string_view::npos;
}

bool is_lazy_int(PyObject* object) { return Py_TYPE(object) == lazy_types[0]; }

// A list or a tuple with `f` of each item; anything else is itself an item.
template <class F>
nb::object map_items(PyObject* object, int depth, const F& f) {
  if (depth == 0 || !(PyList_CheckExact(object) || PyTuple_CheckExact(object))) return f(object);
  nb::list items;
  for (PyObject* item : items_of(object)) items.append(map_items(item, depth - 1, f));
  return PyTuple_CheckExact(object) ? nb::object(nb::tuple(items)) : items;
}

nb::object lift_key(PyObject* key) {
  return map_items(key, PyTuple_CheckExact(key) ? 1 : 0, [](PyObject* item) {
    return is_lazy_int(item) ? wrapped(lazy_value(item)) : nb::borrow(item);
  });
}

// Unless a dtype is given, a float counts as one of the default dtype.
nb::object lift_data(PyObject* data, bool has_dtype) {
  return map_items(data, kMaxRank, [&](PyObject* item) {
    if (!is_lazy(item)) return nb::borrow(item);
    const Tensor& value = lazy_value(item);
    return wrapped(is_lazy_int(item) || has_dtype ? value : to(value, modes.default_float));
  });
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
      PyObject* dtype = argument(arguments, 1, "dtype");
      replace(0, lift_data(values_[0], dtype != nullptr && dtype != Py_None));
    } else if (count_ == 2 && keywords_ == nullptr && is_arithmetic(op->name)) {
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
  const Tensor* x = is_lazy(values_[1]) ? peek(values_[0]) : nullptr;
  if (x == nullptr || x->dtype() == DType::Int32) return;
  const Scalar kind = is_lazy_int(values_[1]) ? Scalar(0) : Scalar(0.0);
  replace(1, wrapped(to(lazy_value(values_[1]), result_type(*x, kind))));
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
