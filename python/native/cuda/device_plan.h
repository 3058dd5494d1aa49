// The plan of a call that has a device: where its tensors were, and where it runs.
#pragma once

#include <map>

#include "finegrad/jit/call_plan.h"
#include "native/call/device_sweeps.h"
#include "native/cuda/device_program.h"

namespace finegrad::python {

class DevicePlan : public std::enable_shared_from_this<DevicePlan> {
 public:
  // Whether a recording in this call should be one that a device can run.
  static bool is_wanted();

  // For a recording that has just finished in this call.
  DevicePlan(std::shared_ptr<Replayer> replayer, std::span<const Tensor> inputs,
             std::span<const Tensor> outputs);

  // Whether these are where the recorded inputs were. If so, the call has the plan's device.
  bool fits(std::span<const Tensor> inputs) const;
  // As `Replayer::run`, for inputs that may be away.
  std::optional<Tensors> run(std::span<const Tensor> inputs);
  // Adds its fields to those of an `Explanation`.
  void report(const nb::dict& fields) const;

 private:
  friend std::optional<Tensors> differentiate_on_device(std::span<const Tensor> outputs,
                                                        std::span<const Ref<Node>> leaves,
                                                        std::span<const Tensor> seeds);
  friend void fetch_for_sweep(std::span<const Tensor> outputs, std::span<const Tensor> seeds);

  // Why it cannot or should not run on the device; empty if it should.
  std::string obstacle(std::span<const Tensor> inputs, std::span<const Tensor> outputs) const;
  std::string estimate_against() const;
  std::optional<Tensors> run_backward(Node& hub, const ReplayedBackward& backward,
                                      const std::vector<bool>& needs_grad,
                                      const std::vector<Ref<Storage>>& seeds);

  std::shared_ptr<CallPlan> plan_;
  nb::object device_;
  bool is_default_;
  std::vector<bool> inputs_on_host_, outputs_on_host_;
  bool as_kernels_ = false;
  std::string host_reason_;
  std::optional<DeviceProgram> forward_;  // unless there is such a reason
  std::map<const plan::Program*, std::shared_ptr<DeviceProgram>> backwards_;
  const char* backward_executor_ = nullptr;  // of the last sweep
};

}  // namespace finegrad::python
