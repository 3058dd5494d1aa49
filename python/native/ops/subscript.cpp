#include "native/ops/subscript.h"

#include "finegrad/ops/compose.h"
#include "native/ops/data.h"

namespace finegrad::python {
namespace {

bool is_whole_slice(PyObject* key) {
  if (!PySlice_Check(key)) return false;
  const auto* slice = reinterpret_cast<PySliceObject*>(key);
  return slice->start == Py_None && slice->stop == Py_None && slice->step == Py_None;
}

// The view for a key that is an int or a native 0-d integer tensor; undefined for any other.
Tensor select_by(const Tensor& x, int dim, PyObject* key) {
  if (int64_t at = 0; PyLong_CheckExact(key) && parse_long(key, at)) return select(x, dim, at);
  if (!is_native(key)) return {};
  const Tensor& at = as_native(key)->value;
  return at.defined() && at.rank() == 0 && is_integer(at.dtype()) ? select(x, dim, at) : Tensor();
}

// The view for x[i], x[:, i] and x[i, j, ...] with ints, without a list of indices; else undefined.
Tensor short_view(const Tensor& x, PyObject* key) {
  if (!PyTuple_CheckExact(key)) return x.rank() > 0 ? select_by(x, 0, key) : Tensor();
  const std::span<PyObject* const> keys = items_of(key);
  if (keys.empty() || std::ssize(keys) > x.rank()) return {};
  if (keys.size() == 2 && is_whole_slice(keys[0])) return select_by(x, 1, keys[1]);
  for (PyObject* item : keys) {
    if (!PyLong_CheckExact(item)) return {};
  }
  Tensor view = select_by(x, 0, keys[0]);
  for (size_t i = 1; i < keys.size() && view.defined(); ++i) view = select_by(view, 0, keys[i]);
  return view;
}

bool parse_bound(PyObject* object, int64_t& out) { return object == Py_None || parse(object, out); }

bool parse_slice(PyObject* object, Index& out) {
  const auto* slice = reinterpret_cast<PySliceObject*>(object);
  Slice bounds;
  const bool parsed = parse_bound(slice->start, bounds.start) &&
                      parse_bound(slice->stop, bounds.stop) &&
                      parse_bound(slice->step, bounds.step);
  out = bounds;
  return parsed;
}

bool parse_list(PyObject* list, Index& out) {
  const Tensor values = tensor_from_data(list, std::nullopt);
  if (!values.defined() || (is_floating(values.dtype()) && values.numel() > 0)) return false;
  out = values.dtype() == DType::Bool ? values : to(values, DType::Int64);
  return true;
}

bool parse_index(PyObject* key, Index& out) {
  if (PySlice_Check(key)) return parse_slice(key, out);
  if (is_list_or_tuple(key)) return parse_list(key, out);
  if (PyRange_Check(key)) return parse_list(own(PySequence_List(key)).ptr(), out);
  if (Tensor array = tensor_from_array(key); array.defined()) {
    // PyTorch does not take a 0-d array as it does a 0-d tensor.
    const bool has_dimensions = array.rank() > 0;
    out = std::move(array);
    return has_dimensions;
  }
  Operand operand;
  if (key == Py_None) {
    out = NewAxis{};
  } else if (key == Py_Ellipsis) {
    out = Ellipsis{};
  } else if (!parse(key, operand) || is_floating(operand.number.dtype())) {
    return false;
  } else if (operand.tensor != nullptr) {
    out = *operand.tensor;
  } else if (operand.number.dtype() == DType::Bool) {
    out = constant(operand.number, DType::Bool);
  } else {
    out = operand.number.as<int64_t>();
  }
  return true;
}

bool picks_elements(const Index& entry) {
  const auto* tensor = std::get_if<Tensor>(&entry);
  return tensor != nullptr && (tensor->rank() > 0 || tensor->dtype() == DType::Bool);
}

class Indices {
 public:
  bool parse(PyObject* key) {
    // PyTorch takes some lists that hold more than numbers for tuples.
    const auto is_number = [](PyObject* item) { return PyLong_Check(item); };
    if (PyList_Check(key) && !std::ranges::all_of(items_of(key), is_number)) return false;
    const auto keys = PyTuple_Check(key) ? items_of(key) : std::span<PyObject* const>(&key, 1);
    if (keys.size() > entries_.size()) return false;
    return std::ranges::all_of(
        keys, [&](PyObject* item) { return parse_index(item, entries_[count_++]); });
  }

  std::span<const Index> entries() const { return {entries_.data(), count_}; }

 private:
  std::array<Index, kMaxRank> entries_;
  size_t count_ = 0;
};

}  // namespace

Tensor get_item(const Tensor& x, PyObject* key) {
  if (Tensor view = short_view(x, key); view.defined()) return view;
  Indices indices;
  return indices.parse(key) ? index(x, indices.entries()) : Tensor();
}

bool set_item(const Tensor& x, PyObject* key, const Operand& values) {
  if (key == Py_False) return true;  // PyTorch records nothing for it
  const Tensor* source = values.tensor;
  const Scalar number = source == nullptr ? checked("setitem", values.number, x.dtype()) : false;
  if (const Tensor view = short_view(x, key); view.defined()) {
    source != nullptr ? assign(view, *source) : assign(view, number);
    return true;
  }
  Indices indices;
  if (!indices.parse(key)) return false;
  if (source != nullptr && std::ranges::any_of(indices.entries(), picks_elements)) {
    expect_same_dtype("setitem", x, *source);
  }
  index_put(x, indices.entries(), source != nullptr ? *source : constant(number, x.dtype()));
  return true;
}

}  // namespace finegrad::python
