// Asks PyTorch, partly by private names, which modes are active.
#include "native/replay/ambient.h"

#include <array>
#include <vector>

#include "native/call/call.h"

namespace finegrad::python {
namespace {

struct ModeName {
  const char* query;  // under torch._C; a call gives something true while the mode is on
  const char* mode;
  bool takes_flag = false;
};

constexpr std::array kModes = {
    ModeName{"_are_functorch_transforms_active", "a torch.func transform"},
    ModeName{"_dynamo.eval_frame.get_eval_frame_callback", "torch.compile"},
    ModeName{"_is_tracing", "torch.jit.trace"},
    ModeName{"is_anomaly_enabled", "anomaly mode"},
    ModeName{"_is_any_autocast_enabled", "autocast"},
    ModeName{"is_inference_mode_enabled", "inference mode"},
    ModeName{"_len_torch_dispatch_stack", "a TorchDispatchMode"},
    ModeName{"_len_torch_function_stack", "a TorchFunctionMode or a default device"},
    ModeName{"_is_torch_function_all_disabled", "DisableTorchFunction"},
    ModeName{"_autograd._top_saved_tensors_default_hooks", "a saved-tensor hook", true},
};

// Enough to find the device of a batch, and bounded for an argument that is a whole data set.
constexpr int kSearchDepth = 3;
constexpr Py_ssize_t kSearchWidth = 8;

struct Mode {
  nb::handle query;
  bool takes_flag;
  Reason reason;
};

// These handles own references that last as long as the process.
struct Torch {
  std::vector<Mode> modes;
  nb::handle forward_ad, current_level, is_cpu, is_grad_enabled, get_default_dtype;
  Reason unsupported, dual_level, other_device;
};
Torch torch;

Reason under(const std::string& mode) {
  return because(mode + " is active, so the plain function ran",
                 "Call the function outside it to use finegrad.");
}

bool is_on(const Mode& mode) {
  const nb::object state = mode.takes_flag ? mode.query(true) : mode.query();
  return PyObject_IsTrue(state.ptr()) == 1;
}

bool holds_other_device(PyObject* value, int depth) {
  if (is_tensor(value)) return !is_native(value) && !nb::getattr(value, torch.is_cpu).is(Py_True);
  if (depth == 0) return false;
  if (PyDict_Check(value)) {
    PyObject* item = nullptr;
    for (Py_ssize_t at = 0; at < kSearchWidth && PyDict_Next(value, &at, nullptr, &item) != 0;) {
      if (holds_other_device(item, depth - 1)) return true;
    }
  } else if (PyList_Check(value) || PyTuple_Check(value)) {
    for (Py_ssize_t i = 0; i < std::min(PySequence_Fast_GET_SIZE(value), kSearchWidth); ++i) {
      if (holds_other_device(PySequence_Fast_GET_ITEM(value, i), depth - 1)) return true;
    }
  }
  return false;
}

}  // namespace

void load_ambient() {
  const nb::object resolve = nb::module_::import_("pkgutil").attr("resolve_name");
  const auto find = [&](const std::string& name) { return resolve(name.c_str()).release(); };
  torch.is_cpu = PyUnicode_InternFromString("is_cpu");
  torch.current_level = PyUnicode_InternFromString("_current_level");
  torch.is_grad_enabled = find("torch:is_grad_enabled");
  torch.get_default_dtype = find("torch:get_default_dtype");
  torch.forward_ad = find("torch.autograd.forward_ad");
  torch.dual_level = under("forward-mode AD");
  torch.other_device = because("a tensor is not on the CPU, so the plain function ran",
                               "finegrad speeds up tensors on the CPU only.");
  try {
    nb::getattr(torch.forward_ad, torch.current_level);
    for (const ModeName& name : kModes) {
      torch.modes.push_back(
          {find(std::string("torch._C:") + name.query), name.takes_flag, under(name.mode)});
    }
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_AttributeError)) throw;
    torch.unsupported = because(std::string("this version of PyTorch is not supported (") +
                                    nb::str(error.value()).c_str() + "), so the plain function ran",
                                "Install the version that finegrad's README names.");
  }
}

Reason obstacle(nb::handle args, nb::handle kwargs) {
  if (torch.unsupported) return torch.unsupported;
  for (const Mode& mode : torch.modes) {
    if (is_on(mode)) return mode.reason;
  }
  if (nb::cast<int>(nb::getattr(torch.forward_ad, torch.current_level)) >= 0) {
    return torch.dual_level;
  }
  for (const nb::handle value : nb::borrow<nb::tuple>(args)) {
    if (holds_other_device(value.ptr(), kSearchDepth)) return torch.other_device;
  }
  return holds_other_device(kwargs.ptr(), kSearchDepth + 1) ? torch.other_device : nullptr;
}

bool is_surprising(const Reason& obstacle) {
  return obstacle == torch.other_device || obstacle == torch.unsupported;
}

Ambient Ambient::now() {
  return {torch.is_grad_enabled().is(Py_True), torch.get_default_dtype().ptr()};
}

}  // namespace finegrad::python
