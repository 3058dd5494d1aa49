// Records a call with the proof that it can be skipped, and replays it.
#include "native/replay/guarded_plan.h"

#include <array>

#include "finegrad/trace/portable.h"
#include "native/call/custom_node.h"
#include "native/call/regions.h"
#include "native/call/state.h"
#include "native/cuda/device_plan.h"
#include "native/replay/lazy_recording.h"
#include "native/tensor/convert.h"

namespace finegrad::python {
namespace {

// Comparing this many references takes about as long as one eager op.
constexpr int64_t kReferencesPerOp = 50;
constexpr int64_t kFreeReferences = 20'000;

constexpr const char* kKeepSteady =
    "If it changes at every call, pass it as a tensor. A few recurring values each get a plan.";

constexpr const char* kKeepInTensors =
    "Use `torch.where` for an `if`, or move the branch into a decorated function of its own, whose "
    "arms all return new tensors of one shape.";

// Runs a plan. If it is abandoned, the random numbers that it drew go back to their generators.
bool run_plan(const std::vector<nb::object>& generators, const std::function<bool()>& run,
              bool large, bool has_effects) {
  std::vector<nb::object> states;
  if (has_effects) {
    for (const nb::object& generator : generators) states.push_back(generator.attr("get_state")());
  }
  std::optional<nb::gil_scoped_release> released;
  if (large) released.emplace();
  if (run()) return true;
  released.reset();
  for (size_t i = 0; i < states.size(); ++i) generators[i].attr("set_state")(states[i]);
  return false;
}

}  // namespace

nb::object Invocation::run_plain() const {
  return own(PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()));
}

nb::object Invocation::run_in(Call& call) const {
  PyObject** positional = PySequence_Fast_ITEMS(args.ptr());
  const size_t count = PyTuple_GET_SIZE(args.ptr());
  if (PyDict_GET_SIZE(kwargs.ptr()) == 0) return call.run(function, {positional, count, nullptr});
  std::vector<PyObject*> values(positional, positional + count);
  for (const auto [name, value] : nb::borrow<nb::dict>(kwargs)) values.push_back(value.ptr());
  return call.run(function, {values.data(), count, nb::tuple(kwargs).ptr()});
}

nb::tuple Invocation::parameters() const {
  const bool is_bound = PyMethod_Check(function.ptr());
  PyObject* plain = is_bound ? PyMethod_GET_FUNCTION(function.ptr()) : function.ptr();
  if (!PyFunction_Check(plain)) return {};
  const nb::handle code = PyFunction_GET_CODE(plain);
  return nb::steal<nb::tuple>(PyTuple_GetSlice(code.attr("co_varnames").ptr(), is_bound ? 1 : 0,
                                               nb::cast<Py_ssize_t>(code.attr("co_argcount"))));
}

Survey Invocation::survey(const Census& census) const {
  const nb::tuple names = parameters();
  return walk(census, std::array{WalkRoot{function, "function"}, WalkRoot{args, "args", names},
                                 WalkRoot{kwargs, "kwargs"},
                                 WalkRoot{known().global_hooks, "global module hooks"}});
}

Bindings Invocation::roots() const {
  return {nb::borrow(function), nb::borrow(args), nb::borrow(kwargs),
          nb::borrow(known().global_hooks)};
}

bool GuardedPlan::Input::describes(const Tensor& tensor) const {
  return tensor.defined() && tensor.dtype() == dtype && tensor.layout() == layout &&
         tensor.requires_grad() == requires_grad;
}

GuardedPlan::Recorded GuardedPlan::record(Call& call, const Invocation& invocation,
                                          const Census& expected, bool is_lazy, Passes passes,
                                          bool has_branches) {
  auto plan = std::make_shared<GuardedPlan>();
  Survey survey = invocation.survey(expected);
  std::vector<Tensor> inputs;
  Recorded recorded;
  Reason& refusal = recorded.refusal;
  refusal = survey.refusal ? survey.refusal : plan->take_inputs(call, survey, inputs);

  passes.portable |= !refusal && !has_branches && DevicePlan::is_wanted();
  const Portable portable(passes.portable);
  std::optional<Regions::Scope> no_regions;
  if (passes.portable) no_regions.emplace(nullptr);
  std::optional<Recording> recording;
  if (!refusal) recording.emplace(inputs);
  const int64_t custom_nodes = custom_nodes_made();
  LazyRecording lazy(recording && is_lazy, expected, survey.guard, survey.bindings);
  CensusTaker taker(recording ? &recording->refusal() : nullptr, &expected);
  recorded.result = invocation.run_in(call);
  recorded.census = taker.finish();
  lazy.restore_functions();

  if (!recorded.census) {
    refusal = census_cut_short();
    return recorded;
  }
  if (refusal) {
    recorded.settled = recorded.census->covers(expected);
    return recorded;
  }
  if (!recording->refusal().empty()) {
    refusal = because(recording->refusal() + taker.alarm_place(), kMoveOut);
    recorded.settled = true;
    return recorded;
  }
  if (!expected.covers(*recorded.census)) {
    recorded.census->add(expected);
    refusal = because("lines ran that had not been seen before, so the next call is recorded");
    return recorded;
  }

  recorded.settled = true;
  TemplateMaker maker(survey.guard, survey.bindings);
  maker.take_encoded();
  refusal = survey.find_unreached(*recorded.census);
  if (!refusal) refusal = plan->find_changed_input(call, survey);
  if (!refusal) refusal = plan->take_results(survey, recorded.result, maker);
  lazy.end_numbers();
  ReplayOptions options;
  options.passes = passes;
  options.has_only_own_derivatives = custom_nodes_made() == custom_nodes;
  if (refusal) return recorded;
  const std::span<const Tensor> outputs = maker.outputs();
  refusal = plan->make_replayer(*recording, survey, outputs, options);
  if (refusal) return recorded;

  if (current_placement() != nullptr)
    plan->device_plan_ = std::make_shared<DevicePlan>(plan->replayer_, inputs, outputs);
  plan->template_ = std::move(maker).finish();
  plan->guard_ = std::move(survey.guard);
  plan->fallbacks_ = call.fallbacks();
  recorded.plan = std::move(plan);
  return recorded;
}

Reason GuardedPlan::take_inputs(Call& call, const Survey& survey, std::vector<Tensor>& tensors) {
  for (const int32_t binding : survey.tensors) {
    const NativeTensor* native = call.import(survey.bindings[binding].ptr());
    if (native == nullptr) {
      return because(survey.guard.describe(survey.guard.origin(binding)) +
                         " is a tensor that finegrad cannot hold",
                     "Plans take dense tensors of float32, float64, int64, int32 or bool, on the "
                     "CPU and at most one other device.");
    }
    const Tensor& tensor = tensors.emplace_back(native->value);
    inputs_.push_back({binding, tensor.dtype(), tensor.layout(), tensor.requires_grad()});
  }
  return nullptr;
}

// A plan repeats writes to an input's elements, and no other change to it.
Reason GuardedPlan::find_changed_input(Call& call, const Survey& survey) const {
  for (const Input& input : inputs_) {
    const NativeTensor* native = call.import(survey.bindings[input.binding].ptr());
    if (native != nullptr && native->value.layout() == input.layout) continue;
    return because("the body changes the shape of the tensor " +
                       survey.guard.describe(survey.guard.origin(input.binding)),
                   kMoveOut);
  }
  return nullptr;
}

// Besides its result a call may leave tensors in attributes, entries and variables that existed.
Reason GuardedPlan::take_results(const Survey& survey, nb::handle result, TemplateMaker& maker) {
  if (Ambient::now() != ambient_) {
    return because("the body leaves the gradient mode or the default dtype changed",
                   "Use a `with` block, or change it outside the decorated function.");
  }
  const std::vector<Change> changes = survey.guard.changes(survey.bindings);
  for (const Change& change : changes) {
    const std::optional<Destination> destination =
        change.value.is_valid() ? survey.guard.destination(change.position) : std::nullopt;
    const size_t part = destination ? maker.add(change.value) : 0;
    if (!destination || maker.refusal() || !maker.holds_tensor(part)) {
      return because("the body changes " + survey.guard.describe(change.position),
                     "Return the new value, and store it outside the decorated function.");
    }
    stores_.push_back({*destination, part});
  }
  result_part_ = maker.add(result);
  return maker.refusal();
}

Reason GuardedPlan::make_replayer(Recording& recording, const Survey& survey,
                                  std::span<const Tensor> outputs, ReplayOptions options) {
  backward_watch_ = std::make_shared<BackwardWatch>(survey.functions);
  std::vector<nb::object> generators = survey.generators;
  generators.push_back(nb::borrow(known().default_generator));
  if (const Placement* placement = current_placement()) {
    const Quiet quiet;
    generators.push_back(devices("DeviceGenerator")(placement->device()));
  }
  options.watch_backward = [watch = backward_watch_](const auto& sweep) {
    return watch->watch(sweep);
  };
  options.around_run = [generators](const auto& run, bool large, bool has_effects) {
    return run_plan(generators, run, large, has_effects);
  };
  replayer_ = recording.finish(outputs, std::move(options));
  if (!replayer_) return because(recording.refusal(), kMoveOut);
  const auto references = static_cast<int64_t>(survey.guard.size());
  if (references <= kFreeReferences + kReferencesPerOp * replayer_->forward_summary().ops) {
    return nullptr;
  }
  return because("the body can reach " + std::to_string(references) +
                     " references, and comparing them would cost more than its ops do",
                 "Pass in only the part of that state which the call needs.");
}

GuardedPlan::Outcome GuardedPlan::replay(Call& call, const Invocation& invocation) const {
  const auto differs = [&](Position position, const char* how, const char* remedy) {
    return Outcome{{}, because(guard_.describe(position) + how, remedy)};
  };
  if (Ambient::now() != ambient_)
    return {{}, because("PyTorch's modes differ from those recorded")};
  Bindings bindings = invocation.roots();
  if (const std::optional<Position> position = guard_.match(bindings)) {
    return differs(*position, " differs from what was recorded", kKeepSteady);
  }
  std::vector<Tensor> tensors;
  tensors.reserve(inputs_.size());
  for (const Input& input : inputs_) {
    const NativeTensor* native = call.import(bindings[input.binding].ptr());
    if (native == nullptr || !input.describes(native->value)) {
      return differs(guard_.origin(input.binding),
                     " differs from what was recorded in shape, strides, dtype or requires_grad",
                     "Pad to a few recurring shapes, and each gets a plan.");
    }
    tensors.push_back(native->value);
  }
  if (device_plan_ ? !device_plan_->fits(tensors) : current_placement() != nullptr)
    return {{}, because("its tensors are on other devices than those recorded")};

  std::optional<std::vector<Tensor>> outputs =
      device_plan_ ? device_plan_->run(tensors) : replayer_->run(tensors);
  if (!outputs) {
    const std::string site = describe_site(replayer_->miss_site());
    return {{},
            because(replayer_->miss() + (site.empty() ? site : " at " + site), kKeepInTensors),
            true};
  }
  nb::list natives;
  for (Tensor& output : *outputs)
    natives.append(template_.wrap_output(natives.size(), std::move(output)));
  outputs.reset();
  tensors.clear();
  // Those that are stored keep their history, and are not told from the result here.
  if (!stores_.empty()) own_call()->capture = nullptr;
  const std::vector<nb::object> parts =
      template_.build(bindings, nb::tuple(call.finish(std::move(natives))));
  for (const Store& store : stores_) store.destination.store(bindings, parts[store.part]);
  return {parts[result_part_], nullptr};
}

int GuardedPlan::traverse(visitproc visit, void* argument) const {
  const int status = guard_.traverse(visit, argument);
  return status != 0 ? status : template_.traverse(visit, argument);
}

}  // namespace finegrad::python
