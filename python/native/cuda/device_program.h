// One program on a device: as kernels if they are asked for, or else as its exported module.
//
// The first run in either way is also made on the host. After a difference or an error it warns,
// and goes on in the next way. The last is the host, which is the caller's business.
#pragma once

#include "finegrad/jit/program_run.h"
#include "native/call/placement.h"

namespace finegrad::python {

// A run's memory as torch tensors on the device.
struct DeviceRun {
  nb::object arena;
  std::vector<nb::object> outputs;
  std::optional<exec::Miss> miss;
};

class Executor {
 public:
  virtual ~Executor() = default;
  virtual const char* name() const = 0;
  // Whether it may run now, under PyTorch's settings.
  virtual bool is_allowed() const { return true; }
  // Each input is a tensor whose first element starts that base.
  virtual DeviceRun run(std::span<const nb::object> inputs) = 0;
};

class DeviceProgram {
 public:
  DeviceProgram(std::shared_ptr<const plan::Program> program, bool as_kernels)
      : program_(std::move(program)), way_(as_kernels ? Way::Kernels : Way::Module) {}

  // Nothing if it must run on the host, and `reason` then says why.
  std::optional<DeviceRun> run(Placement& placement, std::span<Storage* const> inputs);

  // Of the last run: "kernels", "module" or "host".
  const char* executor() const { return executor_ ? executor_->name() : "host"; }
  // Why it left an earlier way; empty if it has not.
  const std::string& reason() const { return reason_; }
  // Whether the program has no other owner.
  bool is_orphan() const { return program_.use_count() == 1; }

 private:
  enum class Way : uint8_t { Kernels, Module, Host };

  std::optional<DeviceRun> attempt(Placement& placement, std::span<Storage* const> inputs);
  void leave(Way way, const std::string& reason, bool warns);

  std::shared_ptr<const plan::Program> program_;
  Way way_;
  std::shared_ptr<Executor> executor_;  // null until that way's first run
  bool is_verified_ = false;
  std::string reason_;
};

// Whether it is one of NVIDIA's.
bool has_kernels(nb::handle device);

// For one of NVIDIA's devices. The program must outlive it.
std::shared_ptr<Executor> make_kernel_executor(const plan::Program& program, size_t inputs,
                                               nb::handle device);

// On copies of the inputs.
ProgramRun run_on_host(const plan::Program& program, std::span<Storage* const> inputs);

// Throws an Error unless a run on the host, from these inputs, gives the same.
void compare_with_host(const plan::Program& program, std::span<Storage* const> inputs,
                       const DeviceRun& run);

void bind_cuda(nb::module_& module);

}  // namespace finegrad::python
