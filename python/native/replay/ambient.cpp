// Asks PyTorch which modes are active.
#include "native/replay/ambient.h"

#include <vector>

#include "native/call/pytorch.h"
#include "native/track/track.h"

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
  nb::handle forward_ad, current_level, is_cpu;
  Reason unsupported, dual_level, other_device;
};
Torch torch;

Reason under(const std::string& mode) {
  return because(mode + " is active, so the plain function ran",
                 "Call the function outside it to use finegrad.");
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
  torch.is_cpu = PyUnicode_InternFromString("is_cpu");
  torch.forward_ad = nb::object(pytorch.module.attr("FORWARD_LEVEL")[0]).release();
  torch.current_level = nb::object(pytorch.module.attr("FORWARD_LEVEL")[1]).release();
  torch.dual_level = under("forward-mode AD");
  torch.other_device = because("a tensor is not on the CPU, so the plain function ran",
                               "finegrad speeds up tensors on the CPU only.");
  try {
    nb::getattr(torch.forward_ad, torch.current_level);
    for (const nb::handle mode : pytorch.module.attr("unfollowed_modes")())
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
    if (is_true(state) && !is_bystander(state)) return mode.reason;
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
