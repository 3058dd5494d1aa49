// The rows that make new tensors. Random ones are in def_random.cpp.
#include <cmath>

#include "finegrad/ops/compose.h"
#include "native/ops/data.h"
#include "native/ops/table.h"

namespace finegrad::python {
namespace {

using MaybeDType = std::optional<DType>;

std::string with_options(const std::string& parameters) {
  return parameters +
         ", dtype=None, ~layout=torch.strided, ~device=None, requires_grad=False, "
         "~pin_memory=False";
}

std::string with_like_options(const std::string& parameters) {
  return with_options(parameters) + ", ~memory_format=torch.preserve_format";
}

// The dtype that PyTorch gives a tensor of this number.
DType dtype_for(Scalar value) {
  return is_floating(value.dtype()) ? modes.default_float : value.dtype();
}

Tensor filled(const Dims& shape, Scalar value, DType dtype) {
  return full(shape, checked("full", value, dtype), dtype);
}

Tensor filled_like(In model, Scalar value, MaybeDType dtype) {
  const DType type = dtype.value_or(model.dtype());
  return full_like(model, checked("full_like", value, type), type);
}

// `empty` gives zeros too: a plan has no use for values that it cannot reproduce.
template <int kValue>
void def_constant(const std::string& name) {
  def("torch." + name, with_options("*size"), [](const Dims& shape, MaybeDType dtype) {
    return full(shape, kValue, dtype.value_or(modes.default_float));
  });
  def("torch." + name + "_like", with_like_options("input, *"),
      [](In model, MaybeDType dtype) { return filled_like(model, kValue, dtype); });
  def(".new_" + name, with_options("self, *size"),
      [](In model, const Dims& shape, MaybeDType dtype) {
        return full(shape, kValue, dtype.value_or(model.dtype()));
      });
}

Tensor identity(int64_t rows, int64_t columns, MaybeDType dtype) {
  return eye(rows, columns, dtype.value_or(modes.default_float));
}

Tensor range(Scalar start, Scalar end, Scalar step, MaybeDType dtype) {
  const DType widest = std::max({start.dtype(), end.dtype(), step.dtype()});
  const DType type = dtype.value_or(is_floating(widest) ? modes.default_float : DType::Int64);
  const double steps = (end.as<double>() - start.as<double>()) / step.as<double>();
  // Within this, doubles count the steps exactly.
  constexpr double kLimit = 0x1p31;
  expect(steps >= 0 && steps < kLimit && std::abs(start.as<double>()) < kLimit &&
             std::abs(end.as<double>()) < kLimit && std::isfinite(step.as<double>()),
         "arange", "a step that leads from the start to the end", start.as<double>(), ", ",
         end.as<double>(), " and ", step.as<double>());
  if (type == DType::Bool || (is_floating(widest) && !is_floating(type))) return {};
  Tensor values = arange(static_cast<int64_t>(std::ceil(steps)));
  if (is_floating(widest)) values = to(values, DType::Float64);
  if (step.as<double>() != 1) values = values * step;
  if (start.as<double>() != 0) values = values + start;
  return to(values, type);
}

// Each half counts from its own end, so that both ends are exact.
Tensor linspace(double start, double end, int64_t count, MaybeDType dtype) {
  const DType type = dtype.value_or(modes.default_float);
  if (!is_floating(type) || count < 2) return {};
  const double step = (end - start) / static_cast<double>(count - 1);
  const Tensor at = to(arange(count), DType::Float64);
  return to(where(at < count / 2, start + step * at, end - step * (count - 1 - at)), type);
}

Tensor copy_of_data(PyObject* data, MaybeDType dtype) {
  if (const Tensor copy = tensor_from_array(data); copy.defined()) {
    return to(copy, dtype.value_or(copy.dtype()));
  }
  const Tensor* source = peek(data);
  if (source == nullptr) return tensor_from_data(data, dtype);
  const DType type = dtype.value_or(source->dtype());
  return type == source->dtype() ? clone(detach(*source)) : to(detach(*source), type);
}

Tensor as_tensor(PyObject* data, MaybeDType dtype) {
  const Tensor* source = peek(data);
  if (source == nullptr) return tensor_from_data(data, dtype);
  return to(*source, dtype.value_or(source->dtype()));
}

Tensor legacy_empty(In model, std::initializer_list<Scalar> sizes) {
  Dims shape;
  for (const Scalar size : sizes) {
    if (size.dtype() != DType::Int64) return {};
    shape.push_back(size.as<int64_t>());
  }
  return zeros(shape, model.dtype());
}

}  // namespace

void def_factories() {
  def_constant<0>("zeros");
  def_constant<0>("empty");
  def_constant<1>("ones");
  def("torch.full", with_options("size, fill_value, *"),
      [](const Dims& shape, Scalar value, MaybeDType dtype) {
        return filled(shape, value, dtype.value_or(dtype_for(value)));
      });
  def("torch.full_like", with_like_options("input, fill_value, *"), filled_like);
  def(".new_full", with_options("self, size, fill_value, *"),
      [](In model, const Dims& shape, Scalar value, MaybeDType dtype) {
        return filled(shape, value, dtype.value_or(model.dtype()));
      });
  def("torch.scalar_tensor", with_options("s, *"), [](Scalar value, MaybeDType dtype) {
    return filled({}, value, dtype.value_or(modes.default_float));
  });
  def("torch.eye", with_options("n, m, *"), identity);
  def("torch.eye", with_options("n, *"),
      [](int64_t n, MaybeDType dtype) { return identity(n, n, dtype); });
  def("torch.arange", with_options("end, *"),
      [](Scalar end, MaybeDType dtype) { return range(0, end, 1, dtype); });
  def("torch.arange", with_options("start, end, step=1, *"), range);
  def("torch.linspace", with_options("start, end, steps, *"), linspace);

  const std::string options = "data, *, dtype=None, ~device=None, requires_grad=False";
  def("torch.tensor", options + ", ~pin_memory=False", copy_of_data);
  def(".new_tensor", "self, " + options, [](In model, PyObject* data, MaybeDType dtype) {
    return copy_of_data(data, dtype.value_or(model.dtype()));
  });
  def(".new", "self, data", [](In model, PyObject* data) {
    return PyList_CheckExact(data) ? tensor_from_data(data, model.dtype()) : Tensor();
  });
  // Sizes come one by one or as a torch.Size. Any other tuple would be data.
  def(".new", "self, size", [](In model, PyObject* size) {
    Dims shape;
    const bool is_size = std::string_view(Py_TYPE(size)->tp_name) == "torch.Size";
    return is_size && parse(size, shape) ? zeros(shape, model.dtype()) : Tensor();
  });
  def(".new", "self, rows", [](In model, Scalar rows) { return legacy_empty(model, {rows}); });
  def(".new", "self, rows, columns",
      [](In model, Scalar rows, Scalar columns) { return legacy_empty(model, {rows, columns}); });
  def("torch.as_tensor", "data, *, dtype=None, ~device=None", as_tensor, Trait::MayReturnSelf);
}

}  // namespace finegrad::python
