// What the bridge needs of PyTorch: its callables, its modes, and its tensors' memory.
#pragma once

#include <optional>

#include "native/call/call.h"
#include "native/tensor/python_api.h"

namespace finegrad::python {

// Modules of `finegrad._call`, and what is used often of them. They last as long as the process.
struct PyTorch {
  nb::handle module;  // `pytorch`
  nb::handle doors, engine, functions, members, modes;
  nb::handle tensor_type, parameter_type;
  nb::handle is_grad_enabled, set_grad_enabled, get_default_dtype;
  nb::handle disable_torch_function, increment_version;
  nb::handle keeps_graph, runs_every_node;
};
extern PyTorch pytorch;

void load_pytorch();

inline bool is_real(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(pytorch.tensor_type.ptr()));
}

// Counts writes in place. An inference tensor has no such count, and gives 0.
int64_t version_of(nb::handle real);

// Sets PyTorch's gradient mode until the end of a scope.
class TorchGradMode {
 public:
  explicit TorchGradMode(bool enabled);
  TorchGradMode(const TorchGradMode&) = delete;
  TorchGradMode& operator=(const TorchGradMode&) = delete;
  ~TorchGradMode();

 private:
  PyObject* before_ = nullptr;  // null if nothing changed
};

// The elements of a torch.Tensor.
struct Memory {
  std::byte* data;
  Layout layout;
  DType dtype;

  Array array() const { return {data, layout.get(), dtype}; }
};

// Nothing if finegrad cannot hold the tensor.
std::optional<Memory> memory_of(PyObject* real);
// The same, whether or not the host can read that memory.
std::optional<Memory> memory_on_any_device(PyObject* real);

// A torch.Tensor without history on the same memory, which it keeps alive.
nb::object export_tensor(const Tensor& x);
// The same for memory that outlives the result.
nb::object export_array(const Array& array);

}  // namespace finegrad::python
