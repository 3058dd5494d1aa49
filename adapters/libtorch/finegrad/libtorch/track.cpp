// Puts a source in libtorch's way: a callback around each op, and an engine that hooks each save.
#include "finegrad/libtorch/release_abi.h"

#include "finegrad/libtorch/track.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/engine.h>

#include <iostream>

#include "finegrad/libtorch/claim.h"
#include "finegrad/libtorch/source.h"
#include "finegrad/tensor/error.h"

namespace finegrad::libtorch {
namespace {

namespace autograd = torch::autograd;

// The running `Track`.
struct Installed {
  std::shared_ptr<Source> source;
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
};
constinit std::mutex installing;
constinit Installed installed;
constinit std::atomic<bool> is_installed = false;

// Null on a thread that lacks the callback, which libtorch passes on to those of a backward pass.
std::shared_ptr<Source> threads_source() {
  if (!is_installed) return nullptr;
  const std::lock_guard lock(installing);
  const auto is_ours = [](const auto& entry) { return entry.handle_ == installed.callback; };
  const bool is_tracked =
      std::ranges::any_of(at::get_record_function_tls_().sorted_tls_callbacks_, is_ours);
  return is_tracked && installed.source->log.is_recording() ? installed.source : nullptr;
}

// The op whose kernel this thread is in. What that kernel calls is part of it.
constinit thread_local Frame* running_op = nullptr;

struct Running final : at::ObserverContext {
  explicit Running(std::shared_ptr<Source> source) : source(std::move(source)) {
    running_op = &frame;
  }
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;
  ~Running() override { running_op = nullptr; }

  std::shared_ptr<Source> source;
  Frame frame;
};

// Such as `linear`, whose parts are what autograd sees.
bool is_composite(const c10::OperatorName& name) {
  const auto op = c10::Dispatcher::singleton().findOp(name);
  return op && op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op->hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

std::unique_ptr<at::ObserverContext> before_op(const at::RecordFunction& op) {
  if (running_op != nullptr) return nullptr;
  const std::optional<c10::OperatorName> schema = op.operator_name();
  std::string_view name = op.name();
  if (schema ? is_composite(*schema) : name != kCallName) return nullptr;
  std::shared_ptr<Source> source = threads_source();
  if (!source) return nullptr;
  auto running = std::make_unique<Running>(std::move(source));
  if (name.starts_with("aten::")) name.remove_prefix(std::string_view("aten::").size());
  running->frame.name = name;
  running->source->begin(running->frame, op.inputs());
  return running;
}

void after_op(const at::RecordFunction& op, at::ObserverContext* context) {
  auto* running = static_cast<Running*>(context);
  if (running == nullptr) return;
  const std::vector<c10::IValue>& results = op.outputs();
  running->source->end(running->frame, Values(results.data(), results.size()));
}

std::function<void()> note_save(const std::shared_ptr<Source>& source, const at::Tensor& x,
                                bool is_hooked) {
  return [weak = std::weak_ptr(source), id = source->save(running_op, x, is_hooked)] {
    if (const auto alive = weak.lock()) alive->log.unpack(id);
  };
}

// Keeps a saved tensor as libtorch would, or leaves that to the user's own hooks.
class Hooks final : public autograd::SavedVariableHooks {
 public:
  Hooks(std::shared_ptr<Source> source, std::unique_ptr<SavedVariableHooks> users)
      : source_(std::move(source)), users_(std::move(users)) {}

  void call_pack_hook(const at::Tensor& x) override {
    note_unpack_ = note_save(std::exchange(source_, nullptr), x, users_ != nullptr);
    if (users_) return users_->call_pack_hook(x);
    // A result would otherwise keep its own node alive.
    kept_ = x.is_leaf() ? x : x.tensor_data();
    version_ = kept_._version();
  }

  // A hook switches libtorch's own check off.
  at::Tensor call_unpack_hook() override {
    note_unpack_();
    if (users_) return users_->call_unpack_hook();
    TORCH_CHECK(kept_._version() == version_,
                "one of the variables needed for gradient computation has been modified by an ",
                "inplace operation: [", kept_.toString(), " ", shape(), "] is at version ",
                kept_._version(), "; expected version ", version_, " instead.");
    return kept_;
  }

  std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>> retrieve_unpack_hook_data()
      const override {
    return users_ ? users_->retrieve_unpack_hook_data()
                  : SavedVariableHooks::retrieve_unpack_hook_data();
  }

 private:
  at::IntArrayRef shape() const { return kept_.is_nested() ? at::IntArrayRef() : kept_.sizes(); }

  std::shared_ptr<Source> source_;  // until it packs
  std::unique_ptr<SavedVariableHooks> users_;
  std::function<void()> note_unpack_;
  at::Tensor kept_;
  int64_t version_ = 0;
};

// The engine that the program had, which still does all the work.
constinit std::atomic<autograd::Engine*> own_engine = nullptr;

struct HookingEngine final : autograd::Engine {
  std::unique_ptr<autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    auto users = own_engine.load()->get_default_saved_variable_hooks();
    std::shared_ptr<Source> source = threads_source();
    if (!source) return users;
    return std::make_unique<Hooks>(std::move(source), std::move(users));
  }
  autograd::variable_list execute(const autograd::edge_list& roots,
                                  const autograd::variable_list& inputs, bool keep_graph,
                                  bool create_graph, bool accumulate_grad,
                                  const autograd::edge_list& outputs) override {
    return own_engine.load()->execute(roots, inputs, keep_graph, create_graph, accumulate_grad,
                                      outputs);
  }
  c10::intrusive_ptr<at::ivalue::Future> execute_with_graph_task(
      const std::shared_ptr<autograd::GraphTask>& task, c10::intrusive_ptr<autograd::Node> root,
      autograd::InputBuffer&& inputs) override {
    return own_engine.load()->execute_with_graph_task(task, std::move(root), std::move(inputs));
  }
  std::unique_ptr<autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return own_engine.load()->make_anomaly_metadata();
  }
};

// Never destroyed: another thread may be inside it.
autograd::Engine& hooking_engine() {
  static auto* const engine = new HookingEngine;
  return *engine;
}

}  // namespace

std::function<void()> claim(const at::Tensor& x) {
  const std::shared_ptr<Source> source = threads_source();
  return source ? note_save(source, x, true) : nullptr;
}

Track::Track(const Named& parameters, int64_t max_events) {
  const std::lock_guard lock(installing);
  if (installed.source) {
    fail("libtorch::Track: expected one scope at a time, got a second; stop the first");
  }
  installed.source = source_ = std::make_shared<Source>(parameters, max_events);
  installed.callback = at::addThreadLocalCallback(at::RecordFunctionCallback(before_op, after_op)
                                                      .needsInputs(true)
                                                      .needsOutputs(true)
                                                      .scopes({at::RecordScope::FUNCTION}));
  own_engine = &autograd::Engine::get_default_engine();
  autograd::set_default_engine_stub(hooking_engine);
  is_installed = true;
}

Track::~Track() {
  try {
    stop();
  } catch (const std::exception& error) {
    // A device can fail, and warnings can be errors.
    std::cerr << error.what() << '\n';
  }
}

void Track::name(const at::Tensor& tensor, std::string_view name) { source_->name(tensor, name); }

void Track::stop() {
  if (!std::exchange(is_running_, false)) return;
  {
    const std::lock_guard lock(installing);
    is_installed = false;
    autograd::set_default_engine_stub([]() -> autograd::Engine& { return *own_engine; });
    at::removeCallback(std::exchange(installed, {}).callback);
    source_->stop();
  }
  source_->settle();
  if (const std::string warning = source_->log.warning(); !warning.empty()) TORCH_WARN(warning);
}

track::Report Track::report() const {
  source_->settle();
  return track::analyse(source_->log);
}

}  // namespace finegrad::libtorch
