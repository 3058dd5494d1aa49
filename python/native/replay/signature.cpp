// Hashes the shapes, numbers and lengths near the top of a call's arguments.
#include "native/replay/signature.h"

#include <algorithm>

#include "native/call/placement.h"

namespace finegrad::python {
namespace {

constexpr int kDepth = 2;
constexpr Py_ssize_t kWidth = 8;

uint64_t address(const void* object) { return reinterpret_cast<uintptr_t>(object); }

uint64_t hash_of(Call& call, PyObject* value, int depth) {
  const PyTypeObject* type = Py_TYPE(value);
  uint64_t hash = address(type);
  if (type == &PyLong_Type || type == &PyBool_Type || type == &PyUnicode_Type) {
    return hash_mix(hash, PyObject_Hash(value));
  }
  if (type == &PyFloat_Type) return hash_mix(hash, std::hash<double>()(PyFloat_AS_DOUBLE(value)));
  if (PyList_Check(value) || PyTuple_Check(value)) {
    hash = hash_mix(hash, Py_SIZE(value));
    for (Py_ssize_t i = 0; depth > 0 && i < std::min(Py_SIZE(value), kWidth); ++i) {
      hash = hash_mix(hash, hash_of(call, PySequence_Fast_ITEMS(value)[i], depth - 1));
    }
    return hash;
  }
  const NativeTensor* native = is_tensor(value) && !is_native(value) ? call.import(value) : nullptr;
  if (native == nullptr) return hash;
  const Tensor& tensor = native->value;
  hash = hash_mix(hash, static_cast<uint64_t>(tensor.dtype()) * 2 + tensor.requires_grad());
  return hash_mix(hash, tensor.layout()->hash);
}

}  // namespace

Signature::Signature(Call& call, const Invocation& invocation) {
  for (const nb::handle value : nb::borrow<nb::tuple>(invocation.args)) {
    arguments_.push_back(hash_of(call, value.ptr(), kDepth));
  }
  for (const auto [name, value] : nb::borrow<nb::dict>(invocation.kwargs)) {
    arguments_.push_back(
        hash_mix(hash_of(call, name.ptr(), 0), hash_of(call, value.ptr(), kDepth)));
  }
  const Ambient ambient = Ambient::now();
  key_ = address(ambient.default_dtype) + ambient.grad_enabled +
         (current_placement() != nullptr ? 2 : 0);
  for (const uint64_t argument : arguments_) key_ = hash_mix(key_, argument);
}

Reason Signature::difference(const Signature& earlier, const Invocation& invocation) const {
  const auto [ours, theirs] = std::ranges::mismatch(arguments_, earlier.arguments_);
  if (ours == arguments_.end()) {
    return because("this is the first call with these arguments in this gradient mode");
  }
  const size_t index = ours - arguments_.begin();
  const size_t positional = nb::len(invocation.args);
  const nb::tuple parameters = invocation.parameters();
  std::string name = "args[" + std::to_string(index) + ']';
  if (index >= positional) {
    name = text_of(nb::list(invocation.kwargs)[index - positional].ptr());
  } else if (index < parameters.size()) {
    name = text_of(parameters[index].ptr());
  }
  return because("`" + name + "` has a shape, dtype or value that has not been seen before",
                 "Pass numbers that keep changing as tensors, and pad to a few recurring shapes.");
}

}  // namespace finegrad::python
