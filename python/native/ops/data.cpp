#include "native/ops/data.h"

#include "finegrad/ops/compose.h"

namespace finegrad::python {
namespace {

// The innermost items of nested lists, in order.
struct Leaves {
  std::vector<Operand> items;
  DType dtype = DType::Bool;
  bool has_tensors = false;
};

bool add_leaf(PyObject* object, Leaves& leaves) {
  Operand leaf;
  if (!parse(object, leaf)) return false;
  DType dtype = leaf.number.dtype();
  if (leaf.tensor != nullptr) {
    if (leaf.tensor->numel() != 1) return false;
    dtype = leaf.tensor->dtype();
    leaves.has_tensors = true;
  } else {
    dtype = numpy_dtype(nb::handle(object).type().ptr())
                .value_or(is_floating(dtype) ? modes.default_float : dtype);
  }
  leaves.dtype = std::max(leaves.dtype, dtype);
  leaves.items.push_back(leaf);
  return true;
}

bool collect(PyObject* object, const Dims& shape, int dim, Leaves& leaves) {
  if (dim == shape.size()) return add_leaf(object, leaves);
  if (!is_list_or_tuple(object) || Py_SIZE(object) != shape[dim]) return false;
  return std::ranges::all_of(items_of(object),
                             [&](PyObject* item) { return collect(item, shape, dim + 1, leaves); });
}

Tensor stack_leaves(const Leaves& leaves, const Dims& shape, DType dtype) {
  std::vector<Tensor> parts;
  parts.reserve(leaves.items.size());
  for (const Operand& leaf : leaves.items) {
    parts.push_back(leaf.tensor != nullptr
                        ? to(squeeze(detach(*leaf.tensor)), dtype)
                        : constant(checked("tensor", leaf.number, dtype), dtype));
  }
  return reshape(stack(parts), shape);
}

}  // namespace

Tensor tensor_from_data(PyObject* data, std::optional<DType> dtype) {
  Dims shape;
  for (PyObject* level = data; is_list_or_tuple(level); level = items_of(level)[0]) {
    shape.push_back(Py_SIZE(level));
    if (shape.back() == 0) break;
  }
  Leaves leaves;
  if (!collect(data, shape, 0, leaves)) return {};
  const DType type = dtype.value_or(leaves.items.empty() ? modes.default_float : leaves.dtype);
  if (leaves.has_tensors) {
    // PyTorch raises for a value that a narrower integer type cannot hold.
    if (is_integer(type) && leaves.dtype > type) return {};
    return stack_leaves(leaves, shape, type);
  }
  std::vector<std::byte> bytes(leaves.items.size() * size_of(type));
  for (size_t i = 0; i < leaves.items.size(); ++i) {
    checked("tensor", leaves.items[i].number, type).store(&bytes[i * size_of(type)], type);
  }
  return from_bytes(bytes.data(), shape, type);
}

Tensor tensor_from_array(PyObject* array) {
  if (std::string_view(Py_TYPE(array)->tp_name) != "numpy.ndarray") return {};
  const nb::object description = nb::getattr(array, "dtype");
  if (!nb::getattr(description, "isnative").is(Py_True)) return {};
  const std::optional<DType> dtype = numpy_dtype(nb::getattr(description, "type").ptr());
  Dims shape;
  if (!dtype || !parse(nb::getattr(array, "shape").ptr(), shape)) return {};
  // PyTorch refuses an array that runs backwards.
  Dims strides;
  if (!parse(nb::getattr(array, "strides").ptr(), strides) ||
      std::ranges::any_of(strides, [](int64_t stride) { return stride < 0; })) {
    return {};
  }
  const nb::object bytes = nb::getattr(array, "tobytes")();
  return from_bytes(PyBytes_AS_STRING(bytes.ptr()), shape, *dtype);
}

}  // namespace finegrad::python
