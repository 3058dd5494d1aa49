#include "native/tensor/convert.h"

#include <array>
#include <string>

#include "native/tensor/lazy_number.h"

namespace finegrad::python {
namespace {

// Never released: they must outlive every native tensor.
struct Known {
  std::array<PyObject*, kDTypeCount> dtypes;
  std::array<PyObject*, kDTypeCount> numpy_scalars;
  PyObject* size_type;
  PyObject* cpu;
};
Known known;

struct CachedSize {
  Dims sizes;
  PyObject* object = nullptr;
};
std::array<CachedSize, 256> size_cache;

PyObject* keep(nb::object object) { return object.release().ptr(); }

std::optional<DType> position_in(const std::array<PyObject*, kDTypeCount>& list, PyObject* object) {
  const auto* found = std::find(list.begin(), list.end(), object);
  if (found == list.end()) return std::nullopt;
  return static_cast<DType>(found - list.begin());
}

template <class List>
bool parse_integers(PyObject* object, List& out) {
  for (PyObject* item : items_of(object)) {
    int64_t value = 0;
    if (!parse(item, value)) return false;
    out.push_back(value);
  }
  return true;
}

}  // namespace

void load_conversions() {
  const nb::module_ torch = nb::module_::import_("torch");
  const nb::module_ numpy = nb::module_::import_("numpy");
  for (int i = 0; i < kDTypeCount; ++i) {
    const std::string name(name_of(static_cast<DType>(i)));
    known.dtypes[i] = keep(torch.attr(name.c_str()));
    known.numpy_scalars[i] = keep(numpy.attr("dtype")(name.c_str()).attr("type"));
  }
  known.size_type = keep(torch.attr("Size"));
  known.cpu = keep(torch.attr("device")("cpu"));
}

std::optional<DType> numpy_dtype(PyObject* type) { return position_in(known.numpy_scalars, type); }

bool parse_rare_number(PyObject* object, Scalar& out) {
  if (is_lazy(object)) {
    settle(object);
    return parse(object, out);
  }
  if (PyBool_Check(object)) {
    out = object == Py_True;
    return true;
  }
  // PyTorch takes NumPy's bool for a float in some places and refuses it in others.
  const std::optional<DType> dtype = numpy_dtype(nb::handle(object).type().ptr());
  if (!dtype || *dtype == DType::Bool) return false;
  return parse(own(is_floating(*dtype) ? PyNumber_Float(object) : PyNumber_Long(object)).ptr(),
               out);
}

bool parse(PyObject* object, int64_t& out) {
  if (PyLong_Check(object)) return !PyBool_Check(object) && parse_long(object, out);
  Scalar number = false;
  if (!parse(object, number)) {
    const Tensor* tensor = peek(object);
    if (tensor == nullptr || tensor->rank() != 0 || !is_integer(tensor->dtype())) return false;
    number = tensor->scalar();
  }
  if (number.dtype() != DType::Int64) return false;
  out = number.as<int64_t>();
  return true;
}

bool parse(PyObject* object, double& out) {
  Scalar number = false;
  if (!parse(object, number)) return false;
  out = number.as<double>();
  return true;
}

bool parse(PyObject* object, std::string_view& out) {
  if (!PyUnicode_CheckExact(object) || !PyUnicode_IS_ASCII(object)) return false;
  out = {PyUnicode_AsUTF8(object), static_cast<size_t>(PyUnicode_GET_LENGTH(object))};
  return true;
}

bool parse(PyObject* object, DType& out) {
  const std::optional<DType> dtype = position_in(known.dtypes, object);
  if (dtype) out = *dtype;
  return dtype.has_value();
}

bool parse(PyObject* object, OptionalTensor& out) {
  if (object == Py_None) return true;
  const Tensor* tensor = peek(object);
  if (tensor != nullptr) out = {*tensor};
  return tensor != nullptr;
}

bool parse(PyObject* object, Axes& out) {
  if (object == Py_None) return true;
  // An empty list means all dimensions to some of PyTorch's ops, and none to others.
  if (is_list_or_tuple(object)) return parse(object, static_cast<Dims&>(out)) && !out.empty();
  int64_t dim = 0;
  if (!parse(object, dim)) return false;
  out.push_back(dim);
  return true;
}

bool parse(PyObject* object, Dims& out) {
  return is_list_or_tuple(object) && Py_SIZE(object) <= kMaxRank && parse_integers(object, out);
}

bool parse(PyObject* object, std::vector<int64_t>& out) {
  return is_list_or_tuple(object) && parse_integers(object, out);
}

bool parse(PyObject* object, std::vector<Tensor>& out) {
  if (!is_list_or_tuple(object)) return false;
  out.reserve(Py_SIZE(object));
  for (PyObject* item : items_of(object)) {
    const Tensor* tensor = peek(item);
    if (tensor == nullptr) return false;
    out.push_back(*tensor);
  }
  return true;
}

bool is_cpu_device(PyObject* object) {
  if (std::string_view name; parse(object, name)) return name == "cpu";
  return Py_TYPE(object) == Py_TYPE(known.cpu) &&
         PyObject_RichCompareBool(object, known.cpu, Py_EQ) == 1;
}

PyObject* to_python(Scalar value) {
  if (value.dtype() == DType::Bool) return PyBool_FromLong(value.as<int64_t>());
  return keep(own(is_floating(value.dtype()) ? PyFloat_FromDouble(value.as<double>())
                                             : PyLong_FromLongLong(value.as<int64_t>())));
}

PyObject* to_python(DType dtype) { return Py_NewRef(known.dtypes[static_cast<int>(dtype)]); }

PyObject* to_python(std::vector<Tensor> values) {
  nb::object tuple = own(PyTuple_New(static_cast<Py_ssize_t>(values.size())));
  Py_ssize_t at = 0;
  for (Tensor& value : values) PyTuple_SET_ITEM(tuple.ptr(), at++, wrap(std::move(value)));
  return keep(std::move(tuple));
}

PyObject* to_python(std::pair<Tensor, Tensor> values) {
  return to_python(std::vector{std::move(values.first), std::move(values.second)});
}

nb::tuple tuple_of(const Dims& values) {
  nb::list list;
  for (const int64_t value : values) list.append(value);
  return nb::tuple(list);
}

nb::object size_object(const Layout& layout) {
  CachedSize& cached = size_cache[layout->hash % size_cache.size()];
  if (cached.object != nullptr && cached.sizes == layout->sizes) return nb::borrow(cached.object);
  nb::object size = nb::handle(known.size_type)(tuple_of(layout->sizes));
  cached.sizes = layout->sizes;
  Py_XSETREF(cached.object, Py_NewRef(size.ptr()));
  return size;
}

}  // namespace finegrad::python
