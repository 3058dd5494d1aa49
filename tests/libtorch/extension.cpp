// The adapter as an extension uses it: wrapped programs, libtorch's own models, and tracking, as
// the ops of `torch.ops.finegrad_test`.
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/transformercoder.h>
#include <torch/optim/adam.h>

#include "finegrad/libtorch/track.h"
#include "finegrad/libtorch/wrap.h"
#include "program.h"

namespace {

namespace fg = finegrad;
namespace nn = torch::nn;
using Optionals = c10::List<std::optional<at::Tensor>>;
using Variables = std::vector<at::Tensor>;

struct Function {
  Function(const std::string& text, bool replays)
      : replays(replays), eager(Program(text)), jitted(fg::jit(Program(text))) {}

  bool replays;
  fg::libtorch::Wrapped<Program> eager;
  fg::libtorch::Wrapped<fg::Jitted<Program>> jitted;
};

// Tests make these before they start threads.
std::vector<std::unique_ptr<Function>> functions;

int64_t wrap(const std::string& text, bool replays) {
  functions.push_back(std::make_unique<Function>(text, replays));
  return std::ssize(functions) - 1;
}

Optionals call(int64_t handle, const Optionals& given) {
  Variables arguments;
  for (const std::optional<at::Tensor> x : given) arguments.push_back(x.value_or(at::Tensor()));
  const Function& f = *functions.at(handle);
  Optionals results;
  for (const at::Tensor& x : f.replays ? f.jitted(arguments) : f.eager(arguments)) {
    results.push_back(x.defined() ? std::optional(x) : std::nullopt);
  }
  return results;
}

at::Tensor weigh(const at::Tensor& x, const Variables& terms, double factor) {
  static const auto f = fg::libtorch::wrap(
      fg::jit([](const fg::Tensor& first, double k, const fg::Tensors& rest,
                 const fg::Tensor& last) { return first * k + sum(stack(rest), {0}) * last; }));
  return f(x, factor, at::TensorList(terms), terms.back());
}

std::unique_ptr<fg::libtorch::Track> scope;

at::Tensor named(const at::Tensor& x, std::string_view name) {
  if (scope) scope->name(x, name);
  return x;
}

struct Square : torch::autograd::Function<Square> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x) {
    context->save_for_backward({x});
    return x * x;
  }
  static Variables backward(torch::autograd::AutogradContext* context, const Variables& grads) {
    return {2 * context->get_saved_variables()[0] * grads[0]};
  }
};

struct Model : nn::Module {
  explicit Model(const std::string& kind) {
    if (kind == "mlp") {
      forward = [first = register_module("linear1", nn::Linear(8, 16)),
                 second = register_module("linear2", nn::Linear(16, 4))](const at::Tensor& x) {
        const at::Tensor q = named(relu(named(first->forward(x), "p")), "q");
        return named(second->forward(q), "r");
      };
    } else if (kind == "transformer") {
      const auto layer = nn::TransformerEncoderLayerOptions(16, 2).dim_feedforward(24);
      forward = [encoder = register_module(
                     "encoder", nn::TransformerEncoder(nn::TransformerEncoderOptions(layer, 2)))](
                    const at::Tensor& x) { return encoder->forward(x); };
    } else {
      forward = [conv = register_module("conv", nn::Conv2d(3, 5, 3)),
                 norm = register_module("norm", nn::BatchNorm2d(5)),
                 head = register_module("head", nn::Linear(45, 4))](const at::Tensor& x) {
        return head->forward(max_pool2d(norm->forward(conv->forward(x)).relu_(), 2).flatten(1));
      };
    }
  }

  std::function<at::Tensor(const at::Tensor&)> forward;
};

std::shared_ptr<Model> model;

Variables make_model(const std::string& kind) {
  model = std::make_shared<Model>(kind);
  return model->parameters();
}

void train(const at::Tensor& x, const at::Tensor& target, bool updates) {
  mse_loss(model->forward(x), target).backward();
  if (updates) torch::optim::Adam(model->parameters()).step();
}

// A line for each record, then one for each of its saves and accesses, with tabs between fields.
std::string stop_tracking() {
  const auto spent = std::move(scope);
  spent->stop();
  std::ostringstream out;
  const auto line = [&](const auto&... fields) { ((out << fields << '\t'), ...) << '\n'; };
  const fg::track::Report report = spent->report();
  for (const fg::track::TensorRecord& x : report.tensors) {
    line("tensor", x.name, at::IntArrayRef(x.shape), x.nbytes, name_of(x.kind), x.module, x.op,
         x.freed.value_or(-1), x.idle ? x.idle->length() : -1);
    for (const auto& save : x.saves) line("save", save.op, save.module, save.time);
    for (const auto& use : x.accesses) {
      line("access", name_of(use.phase), name_of(use.mode), use.op, use.module, use.start, use.end);
    }
  }
  return out.str();
}

// A device whose clock gains a second at each event, however fast the host is.
constexpr c10::DeviceType kSlowDevice = c10::DeviceType::VE;
struct SlowDevice final : c10::impl::NoOpDeviceGuardImpl<kSlowDevice> {
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    static int64_t seconds = 0;
    *event = new int64_t(++seconds);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<int64_t*>(event);
  }
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  double elapsedTime(void* from, void* to, c10::DeviceIndex) const override {
    return 1e3 * static_cast<double>(*static_cast<int64_t*>(to) - *static_cast<int64_t*>(from));
  }
};

// Only the argument is of that device.
at::Tensor launch(c10::Device /*device*/) { return at::ones({3}); }

}  // namespace

C10_REGISTER_GUARD_IMPL(VE, SlowDevice)

TORCH_LIBRARY(finegrad_test, ops) {
  ops.def("wrap", wrap);
  ops.def("call", call);
  ops.def("reason", [](int64_t handle) { return functions.at(handle)->jitted.reason(); });
  ops.def("drop", [](int64_t handle) { functions.at(handle).reset(); });
  ops.def("weigh", weigh);
  ops.def("square", [](const at::Tensor& x) { return Square::apply(x); });
  ops.def("make_model", make_model);
  ops.def("train", train);
  ops.def("track", [](int64_t max_events) {
    scope = std::make_unique<fg::libtorch::Track>(model, max_events);
  });
  ops.def("named", [](const at::Tensor& x, const std::string& name) { named(x, name); });
  ops.def("stop_tracking", stop_tracking);
  ops.def("launch", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, launch));
}
