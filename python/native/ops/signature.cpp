#include "native/ops/signature.h"

#include <map>
#include <string>

#include "native/tensor/convert.h"

namespace finegrad::python {
namespace {

PyObject* intern(std::string_view name) {
  return own(PyUnicode_InternFromString(std::string(name).c_str())).release().ptr();
}

bool is_named(PyObject* name, const char* text) {
  return PyUnicode_CompareWithASCIIString(name, text) == 0;
}

// The value of a default, which may mention `torch`.
PyObject* evaluate(std::string_view expression) {
  static std::map<std::string, PyObject*> values;
  PyObject*& value = values[std::string(expression)];
  if (value == nullptr) {
    const nb::dict scope;
    scope["torch"] = nb::module_::import_("torch");
    const nb::str source(expression.data(), expression.size());
    value = nb::builtins()["eval"](source, scope).release().ptr();
  }
  return value;
}

// Whether `value` asks for no more than the default of a parameter that finegrad does not act on.
bool means_default(PyObject* name, PyObject* value, PyObject* fallback) {
  if (value == fallback) return true;
  if (Py_TYPE(value) == Py_TYPE(fallback) && PyFloat_CheckExact(value)) {
    return PyFloat_AS_DOUBLE(value) == PyFloat_AS_DOUBLE(fallback);
  }
  if (is_named(name, "device")) return is_cpu_device(value);
  if (is_named(name, "layout") || is_named(name, "memory_format")) return value == Py_None;
  return Py_TYPE(value) == Py_TYPE(fallback) &&
         PyObject_RichCompareBool(value, fallback, Py_EQ) == 1;
}

}  // namespace

std::vector<std::string_view> split_text(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    const size_t start = text.find_first_not_of(' ');
    if (start < end) pieces.push_back(text.substr(start, end - start));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return pieces;
}

Signature::Signature(std::string_view text) {
  for (const std::string_view piece : split_text(text, ',')) add_parameter(piece);
  if (parameters_.size() > kMaxParameters) throw std::length_error(std::string(text));
  positional_ = std::min(positional_, parameters_.size());
  size_t next = arity_;
  for (Parameter& parameter : parameters_) {
    if (parameter.role != Role::Passed) parameter.place = next++;
  }
  if (!variadic_ && arity_ == positional_ && arity_ == parameters_.size()) exact_count_ = arity_;
}

void Signature::add_parameter(std::string_view text) {
  if (text.starts_with('*')) {
    text.remove_prefix(1);
    variadic_ = !text.empty();
    positional_ = parameters_.size() + (variadic_ ? 1 : 0);
    if (!variadic_) return;
  }
  const bool fixed = text.starts_with('~');
  if (fixed) text.remove_prefix(1);
  const size_t equals = text.find('=');
  const std::string_view name = text.substr(0, equals);
  Role role = name == "requires_grad" || name == "inplace" ? Role::Applied : Role::Passed;
  if (fixed) role = Role::Fixed;
  PyObject* fallback = name == text ? nullptr : evaluate(text.substr(equals + 1));
  parameters_.push_back({intern(name), fallback, role, role == Role::Passed ? arity_++ : 0});
}

int Signature::place_of(std::string_view name) const {
  const Parameter* parameter = find(intern(name));
  if (parameter == nullptr || parameter->role == Role::Fixed) return -1;
  return static_cast<int>(parameter->place);
}

const Signature::Parameter* Signature::find(PyObject* keyword) const {
  for (const Parameter& parameter : parameters_) {
    if (parameter.name == keyword) return &parameter;
  }
  // A name made at run time is not interned, and PyTorch also takes NumPy's spellings.
  for (const Parameter& parameter : parameters_) {
    if (PyUnicode_Compare(parameter.name, keyword) == 0 ||
        (is_named(keyword, "axis") && is_named(parameter.name, "dim")) ||
        (is_named(keyword, "keepdims") && is_named(parameter.name, "keepdim"))) {
      return &parameter;
    }
  }
  return nullptr;
}

bool Signature::put(const Parameter& parameter, PyObject* value, Bound& bound) {
  if (std::exchange(bound.values[parameter.place], value) != nullptr) return false;
  if (parameter.role == Role::Applied) return PyBool_Check(value);
  return parameter.role == Role::Passed || means_default(parameter.name, value, parameter.fallback);
}

bool Signature::bind(const Arguments& arguments, Bound& bound) const {
  if (arguments.count > positional_ && !variadic_) return false;
  bound.values = {};
  const size_t given = std::min(arguments.count, positional_);
  for (size_t i = 0; i < given; ++i) {
    PyObject* value = arguments.values[i];
    if (variadic_ && i + 1 == positional_ &&
        (arguments.count > given || !is_list_or_tuple(value))) {
      bound.packed = own(PyTuple_New(static_cast<Py_ssize_t>(arguments.count - i)));
      value = bound.packed.ptr();
      for (size_t k = i; k < arguments.count; ++k) {
        PyTuple_SET_ITEM(value, k - i, Py_NewRef(arguments.values[k]));
      }
    }
    if (!put(parameters_[i], value, bound)) return false;
  }
  if (arguments.keywords != nullptr) {
    PyObject* const* value = arguments.values + arguments.count;
    for (PyObject* keyword : items_of(arguments.keywords)) {
      const Parameter* parameter = find(keyword);
      if (parameter == nullptr || !put(*parameter, *value++, bound)) return false;
    }
  }
  for (size_t i = given; i < parameters_.size(); ++i) {
    PyObject*& value = bound.values[parameters_[i].place];
    if (value == nullptr) value = parameters_[i].fallback;
    if (value == nullptr) return false;
  }
  return true;
}

}  // namespace finegrad::python
