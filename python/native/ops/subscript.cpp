#include "native/ops/subscript.h"

#include "finegrad/ops/compose.h"
#include "finegrad/trace/tracing.h"
#include "native/ops/data.h"

namespace finegrad::python {
namespace {

// Reads an int. Outside a trace, which must see it as a value, a native 0-d integer tensor is one.
[[gnu::always_inline]] inline bool parse_position(PyObject* key, int64_t& out) {
  if (PyLong_CheckExact(key)) return parse_long(key, out);
  if (!is_native(key) || is_tracing()) return false;
  const Tensor& at = as_native(key)->value;
  if (!at.defined() || at.rank() != 0 || at.dtype() != DType::Int64) return false;
  out = *reinterpret_cast<const int64_t*>(at.view().data());
  return true;
}

// Adds to `delta` the offset of `key` along dimension `dim`; false if it is no position there.
[[gnu::always_inline]] inline bool step_to(const LayoutData& layout, int dim, PyObject* key,
                                           int64_t& delta) {
  int64_t at = 0;
  if (dim >= layout.rank() || !parse_position(key, at)) return false;
  if (at < 0) at += layout.sizes[dim];
  if (at < 0 || at >= layout.sizes[dim]) return false;
  delta += at * layout.strides[dim];
  return true;
}

// Cuts a dimension of `size` to a slice without a step; false for any other slice.
bool cut(PyObject* key, int64_t& size, int64_t& start) {
  const auto* slice = reinterpret_cast<PySliceObject*>(key);
  const auto bound = [&](PyObject* object, int64_t& out) {
    if (object == Py_None) return true;
    if (!parse_position(object, out)) return false;
    out = std::clamp<int64_t>(out < 0 ? out + size : out, 0, size);
    return true;
  };
  int64_t stop = size;
  if (slice->step != Py_None || !bound(slice->start, start) || !bound(slice->stop, stop))
    return false;
  size = std::max<int64_t>(stop - start, 0);
  return true;
}

// The view for positions, slices without steps, None and `...`, made in one step; else undefined.
[[gnu::noinline]] Tensor basic_view(const Tensor& x, std::span<PyObject* const> keys) {
  const LayoutData& from = *x.layout();
  Dims sizes;
  Dims strides;
  int64_t delta = 0;
  int dim = 0;
  const auto keep = [&](int64_t size) {
    sizes.push_back(size);
    strides.push_back(from.strides[dim++]);
  };
  for (size_t i = 0; i < keys.size(); ++i) {
    if (PySlice_Check(keys[i]) && dim < from.rank()) {
      int64_t size = from.sizes[dim];
      int64_t start = 0;
      if (!cut(keys[i], size, start)) return {};
      delta += start * from.strides[dim];
      keep(size);
    } else if (keys[i] == Py_None) {
      sizes.push_back(1);
      strides.push_back(dim < from.rank() ? from.sizes[dim] * from.strides[dim] : 1);
    } else if (keys[i] == Py_Ellipsis) {
      int later = 0;
      for (PyObject* key : keys.subspan(i + 1)) later += key != Py_None ? 1 : 0;
      while (dim < from.rank() - later) keep(from.sizes[dim]);
      if (std::ranges::count(keys, Py_Ellipsis) > 1) return {};
    } else if (!step_to(from, dim++, keys[i], delta)) {
      return {};
    }
  }
  while (dim < from.rank()) keep(from.sizes[dim]);
  return restride(x, sizes, strides, delta);
}

// The same, and sooner for positions alone, whose layout needs no search.
[[gnu::always_inline]] inline Tensor short_view(const Tensor& x, PyObject* const& key) {
  if (has_shadows(x)) return {};
  const auto keys = PyTuple_CheckExact(key) ? items_of(key) : std::span(&key, 1);
  int64_t delta = 0;
  Layout rest = x.layout();
  for (PyObject* item : keys) {
    if (!step_to(*rest, 0, item, delta)) return basic_view(x, keys);
    rest = rest.without(0);
  }
  return make_view(x, std::move(rest), delta);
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

[[gnu::noinline]] Tensor pick(const Tensor& x, PyObject* key) {
  Indices indices;
  return indices.parse(key) ? index(x, indices.entries()) : Tensor();
}

}  // namespace

Tensor get_item(const Tensor& x, PyObject* key) {
  Tensor picked = short_view(x, key);
  if (!picked.defined()) picked = pick(x, key);
  return picked;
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
