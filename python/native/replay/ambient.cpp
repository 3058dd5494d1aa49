// Asks PyTorch which modes are active.
#include "native/replay/ambient.h"

#include <vector>

#include "native/call/bystanders.h"
#include "native/call/placement.h"

namespace finegrad::python {
namespace {

// Enough to find the device of a batch, and bounded for an argument that is a whole data set.
constexpr int kSearchDepth = 3;
constexpr Py_ssize_t kSearchWidth = 8;

struct Mode {
  nb::handle query;
  Reason reason;
};

// These handles own references that last as long as the process.
struct Torch {
  std::vector<Mode> modes;
  nb::handle forward_ad, current_level, mode_count;
  Reason unsupported, dual_level, other_device;
};
Torch torch;

Reason under(const std::string& mode) {
  return because(mode + " is active, so the plain function ran",
                 "Call the function outside it to use finegrad.");
}

bool is_out_of_reach(PyObject* real) {
  return !is_cpu(real) &&
         !(memory_on_any_device(real) && is_true(devices("will_do")(nb::getattr(real, "device"))));
}

bool holds_other_device(PyObject* value, int depth) {
  if (is_tensor(value)) return !is_native(value) && is_out_of_reach(value);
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
  torch.mode_count = nb::getattr(pytorch.modes, "function_mode_count").release();
  torch.forward_ad = nb::object(pytorch.modes.attr("FORWARD_LEVEL")[0]).release();
  torch.current_level = nb::object(pytorch.modes.attr("FORWARD_LEVEL")[1]).release();
  torch.dual_level = under("forward-mode AD");
  torch.other_device =
      because("a tensor that is not on the CPU cannot be copied there, so the plain function ran",
              "Use dense tensors of float32, float64, int64, int32 or bool, on a device with "
              "memory, and outside a CUDA graph capture.");
  try {
    nb::getattr(torch.forward_ad, torch.current_level);
    for (const nb::handle mode : pytorch.modes.attr("unfollowed_modes")())
      torch.modes.push_back({nb::object(mode[0]).release(), under(nb::str(mode[1]).c_str())});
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
    const nb::object state = mode.query();
    if (!is_true(state) || is_bystander(state)) continue;
    if (!mode.query.is(torch.mode_count) || devices("default_device")().is_none())
      return mode.reason;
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
  return {pytorch.is_grad_enabled().is(Py_True), pytorch.get_default_dtype().ptr()};
}

}  // namespace finegrad::python
