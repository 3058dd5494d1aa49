// The rows that describe a tensor, read its values, or convert it.
#include "finegrad/ops/compose.h"
#include "native/ops/table.h"
#include "native/tensor/lazy_number.h"

namespace finegrad::python {
namespace {

nb::object nested_list(const Array& array, int dim, const std::byte* at) {
  if (dim == array.layout->rank()) return nb::steal(to_python(Scalar::load(at, array.dtype)));
  nb::list list;
  for (int64_t i = 0; i < array.layout->sizes[dim]; ++i) {
    list.append(
        nested_list(array, dim + 1, at + i * array.layout->strides[dim] * size_of(array.dtype)));
  }
  return list;
}

nb::object number_of(const Tensor& x) { return nb::steal(to_python(x.scalar())); }

// A subclass, such as Parameter, does not format as a number.
nb::object format(PyObject* self, PyObject* spec) {
  const Tensor* x = is_native(self) ? peek(self) : nullptr;
  if (x == nullptr || x->rank() != 0) return {};
  return own(PyObject_Format(number_of(*x).ptr(), spec));
}

nb::object iterate(const Tensor& x) {
  expect(x.rank() > 0, "iter", "a dimension", "a scalar");
  return nb::iter(nb::steal(to_python(unbind(x))));
}

nb::object cpu() {
  static const nb::handle device = nb::module_::import_("torch").attr("device")("cpu").release();
  return nb::borrow(device);
}

nb::object strided() { return nb::module_::import_("torch").attr("strided"); }

int sized_dim(std::string_view op, const Tensor& x, int64_t dim) {
  expect(x.rank() > 0, op, "a dimension", "a scalar");
  return wrap_dim(op, dim, x.rank());
}

template <DType kDType>
void def_cast(std::string_view name) {
  def(
      name, "self, *, ~memory_format=torch.preserve_format",
      [](const Tensor& x) { return to(x, kDType); }, Trait::MayReturnSelf);
}

Tensor cast(const Tensor& x, std::optional<DType> dtype, bool /*non_blocking*/, bool copy) {
  return copy && dtype.value_or(x.dtype()) == x.dtype() ? clone(x)
                                                        : to(x, dtype.value_or(x.dtype()));
}

// For torch.FloatTensor and its kin.
Tensor cast_as_legacy_type(const Tensor& x, PyObject* type) {
  static const nb::handle dtypes =
      nb::getattr(nb::module_::import_("finegrad._call.pytorch"), "LEGACY_DTYPES").release();
  PyObject* found = PyType_Check(type) ? PyDict_GetItem(dtypes.ptr(), type) : nullptr;
  DType dtype{};
  return found != nullptr && parse(found, dtype) ? to(x, dtype) : Tensor();
}

Tensor itself(const Tensor& x) { return x; }

void def_descriptions() {
  def(".shape .size", "self", [](In x) { return size_object(x.layout()); });
  def(".size", "self, dim", [](In x, int64_t dim) { return x.shape()[sized_dim("size", x, dim)]; });
  def(".stride", "self", [](In x) -> nb::object { return tuple_of(x.strides()); });
  def(".stride", "self, dim",
      [](In x, int64_t dim) { return x.strides()[sized_dim("stride", x, dim)]; });
  def(".__len__", "self", [](In x) { return x.shape()[sized_dim("len", x, 0)]; });
  def(".dim .ndim .ndimension", "self", [](In x) { return x.rank(); });
  def("numel .nelement", "input", [](In x) { return x.numel(); });
  def(".dtype", "self", [](In x) { return x.dtype(); });
  def(".element_size .itemsize", "self", [](In x) { return size_of(x.dtype()); });
  def(".device", "self", [](In) { return cpu(); });
  def(".layout", "self", [](In) { return strided(); });
  def("is_floating_point", "input", [](In x) { return is_floating(x.dtype()); });
  def(".is_cpu", "self", [](In) { return true; });
  def("is_complex .is_cuda .is_meta .is_mps .is_nested .is_quantized .is_sparse .is_xpu", "input",
      [](In) { return false; });
  def(".is_contiguous", "self, *, ~memory_format=torch.contiguous_format",
      [](In x) { return x.layout()->contiguous; });
  def(".requires_grad", "self",
      [](In x) { return x.requires_grad() || x.root().kind == Root::Kind::NoGradView; });
  def("torch.result_type", "tensor, other", [](In x, Operand y) {
    return y.tensor != nullptr ? result_type(x, *y.tensor) : result_type(x, y.number);
  });
}

void def_reads() {
  def(".item", "self", number_from);
  def(".__bool__ is_nonzero", "input", [](In x) { return static_cast<bool>(x); });
  def(".__float__", "self", [](In x) { return x.item<double>(); });
  def(".__int__", "self", [](In x) { return own(PyNumber_Long(number_of(x).ptr())); });
  def(".__index__", "self", [](In x) {
    expect(!is_floating(x.dtype()), "index", "an integer tensor", name_of(x.dtype()));
    return x.item<int64_t>();
  });
  def(".tolist", "self", [](In x) {
    if (nb::object lazy = lazy_list(x)) return lazy;
    const Array array = observe(x);
    return nested_list(array, 0, array.data);
  });
  def(".__format__", "self, format_spec", format);
  def(".__iter__", "self", iterate);
  def(".__contains__", "self, element", [](In x, Operand y) {
    return static_cast<bool>(any(y.tensor != nullptr ? x == *y.tensor : x == y.number));
  });
  def("equal", "input, other", [](In x, In y) {
    expect_same_dtype("equal", x, y);
    return x.shape() == y.shape() && static_cast<bool>(all(x == y));
  });
}

void def_conversions() {
  constexpr Trait kSelf = Trait::MayReturnSelf;
  def_cast<DType::Bool>(".bool");
  def_cast<DType::Int32>(".int");
  def_cast<DType::Int64>(".long");
  def_cast<DType::Float32>(".float");
  def_cast<DType::Float64>(".double");
  const std::string options =
      "non_blocking=False, copy=False, *, ~memory_format=torch.preserve_format";
  def(".to", "self, ~device=None, dtype=None, " + options, cast, kSelf);
  def(".to", "self, dtype, " + options, cast, kSelf);
  def(".to .type_as", "self, other", [](In x, In model) { return to(x, model.dtype()); }, kSelf);
  def(".type", "self, dtype", [](In x, DType dtype) { return to(x, dtype); }, kSelf);
  def(".type", "self, dtype", cast_as_legacy_type, kSelf);
  def(".cpu", "self", itself, kSelf);
  def(".contiguous", "self, *, ~memory_format=torch.contiguous_format", contiguous, kSelf);
  def("clone", "input, *, ~memory_format=torch.preserve_format", [](In x) { return clone(x); });
  def("detach", "input", [](In x) { return detach(x); });
}

}  // namespace

void def_attributes() {
  def_descriptions();
  def_reads();
  def_conversions();
}

}  // namespace finegrad::python
