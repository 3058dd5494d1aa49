#include "native/ops/warning.h"

#include "finegrad/ops/create.h"
#include "finegrad/tensor/error.h"
#include "native/tensor/running_call.h"

namespace finegrad::python {
namespace {

// The code that shows a warning is not the body's, so a census must not see it.
bool try_to_warn(const std::string& text, int64_t level) {
  const Shut shut;
  return PyErr_WarnEx(PyExc_UserWarning, text.c_str(), level) == 0;
}

class Warning final : public Routine {
 public:
  explicit Warning(const std::string& text) : text_(text) {}

  std::string_view name() const override { return "warning"; }
  bool has_effects() const override { return true; }
  bool needs_host() const override { return true; }

  void run(std::span<const Array> /*outputs*/, std::span<const Array> /*inputs*/) const override {
    const nb::gil_scoped_acquire gil;
    if (try_to_warn(text_, 1)) return;
    // This abandons the replay, and the body then raises at the user's line.
    PyErr_Clear();
    fail(text_);
  }

 private:
  const std::string& text_;
};

}  // namespace

void warn_as_pytorch(const std::string& text, int64_t level) {
  if (!try_to_warn(text, level)) {
    refuse_replay("a warning was raised as an exception");
    throw nb::python_error();
  }
  if (is_tracing()) trace_routine(std::make_shared<Warning>(text), {}, {});
}

}  // namespace finegrad::python
