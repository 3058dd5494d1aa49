// The host's figures are those of its executor. The device's are typical ones, not measurements:
// only their order of magnitude decides anything.
#include "finegrad/cuda/estimates.h"

namespace finegrad::cuda {
namespace {

constexpr double kHostStep = 0.1;
constexpr double kHostScalarOp = 0.003;
constexpr double kHostWork = 1e-4;
constexpr double kTransfers = 40;  // and the device idles while the host works
constexpr double kTransferredByte = 1e-4;
constexpr double kGraphLaunch = 10;
constexpr double kGraphNode = 2;
constexpr double kDeviceScalarOp = 0.2;
constexpr double kTorchOp = 6;
constexpr double kTorchOpsPerCall = 8;
constexpr double kDeviceWork = 2e-6;

}  // namespace

Estimates estimate(const plan::Program& program, int64_t bytes_moved) {
  double calls = 0;
  double terms = 0;
  for (const plan::Step& step : program.steps) {
    calls += std::holds_alternative<plan::CallStep>(step.work) ? 1 : 0;
    const auto* loop = std::get_if<plan::LoopStep>(&step.work);
    if (loop != nullptr)
      terms += static_cast<double>(program.formulas[loop->loop->formula].terms.size());
  }
  const auto steps = static_cast<double>(program.steps.size());
  const auto scalar_ops = static_cast<double>(program.scalar_ops.size());
  const auto work = static_cast<double>(program.work);
  const double on_either = calls * kTorchOpsPerCall * kTorchOp + work * kDeviceWork;
  return {kTransfers + static_cast<double>(bytes_moved) * kTransferredByte + steps * kHostStep +
              scalar_ops * kHostScalarOp + work * kHostWork,
          on_either + kGraphLaunch + steps * kGraphNode + scalar_ops * kDeviceScalarOp,
          on_either + (steps + terms + scalar_ops) * kTorchOp};
}

}  // namespace finegrad::cuda
