#include "native/cuda/device_program.h"

#include "native/listing/listings.h"

namespace finegrad::python {
namespace {

class ModuleExecutor final : public Executor {
 public:
  ModuleExecutor(const plan::Program& program, nb::handle device)
      : run_(devices("module_runner")(exported_module(program), device)) {}

  const char* name() const override { return "module"; }

  DeviceRun run(std::span<const nb::object> inputs) override {
    nb::list given;
    for (const nb::object& input : inputs) given.append(input);
    const nb::object results = run_(given);
    if (results.is_none()) {
      return {
          {}, {}, exec::Miss{std::string(exec::kValueDiffers) + ", or " + exec::kIndexOutOfRange}};
    }
    DeviceRun run{results[0], {}, {}};
    for (PyObject* output : items_of(results.ptr()).subspan(1))
      run.outputs.push_back(nb::borrow(output));
    return run;
  }

 private:
  nb::object run_;
};

bool is_failure(const nb::python_error& error) {
  return error.matches(PyExc_Exception) && !error.matches(devices("OutOfMemoryError"));
}

// PyTorch's ops raise for some values, such as a singular matrix. If the host objects too, that is
// no fault of the device's.
DeviceRun run_or_miss(Executor& executor, std::span<const nb::object> tensors,
                      const plan::Program& program, std::span<Storage* const> inputs) {
  try {
    return executor.run(tensors);
  } catch (const nb::python_error& error) {
    if (!is_failure(error)) throw;
    std::optional<exec::Miss> miss = run_on_host(program, inputs).miss;
    if (!miss) throw;
    return {{}, {}, std::move(miss)};
  }
}

}  // namespace

void DeviceProgram::leave(Way way, const std::string& reason, bool warns) {
  if (way != way_) return;
  way_ = way == Way::Kernels ? Way::Module : Way::Host;
  executor_.reset();
  is_verified_ = false;
  reason_ = (way == Way::Kernels ? "its kernels were given up: " : "it has no module: ") + reason;
  if (!warns) return;
  const std::string message =
      "finegrad.jit: a plan's " + std::string(way == Way::Kernels ? "kernels" : "module") +
      " failed on the device, so it runs " +
      (way == Way::Kernels ? "as its exported module" : "on the host") + " from now on: " + reason;
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 2) != 0) throw nb::python_error();
}

// Python releases the GIL in here, and another thread may move the program on meanwhile.
std::optional<DeviceRun> DeviceProgram::attempt(Placement& placement,
                                                std::span<Storage* const> inputs) {
  const Way way = way_;
  std::shared_ptr<Executor> executor = executor_;
  bool is_made = executor != nullptr;
  try {
    if (!is_made) {
      executor = way == Way::Kernels
                     ? make_kernel_executor(*program_, inputs.size(), placement.device())
                     : std::make_shared<ModuleExecutor>(*program_, placement.device());
      is_made = true;
      if (way == way_) executor_ = executor;
    }
    if (!executor->is_allowed()) {
      leave(way, "they add atomically, and deterministic algorithms are asked for", false);
      return std::nullopt;
    }
    const bool is_verified = is_verified_ && executor == executor_;
    std::vector<nb::object> tensors;
    for (Storage* input : inputs) tensors.push_back(placement.twin_of(*input));
    DeviceRun run = run_or_miss(*executor, tensors, *program_, inputs);
    if (!is_verified) compare_with_host(*program_, inputs, run);
    if (!run.miss && executor == executor_) is_verified_ = true;
    return run;
  } catch (const Error& error) {
    // A program that cannot be translated or exported has not failed.
    leave(way, error.what(), is_made);
  } catch (const nb::python_error& error) {
    if (!is_failure(error)) throw;
    leave(way, nb::str(error.value()).c_str(), true);
  }
  return std::nullopt;
}

std::optional<DeviceRun> DeviceProgram::run(Placement& placement,
                                            std::span<Storage* const> inputs) {
  const Quiet quiet;
  const TorchGradMode no_gradients(false);
  while (way_ != Way::Host) {
    if (std::optional<DeviceRun> run = attempt(placement, inputs)) return run;
  }
  return std::nullopt;
}

}  // namespace finegrad::python
