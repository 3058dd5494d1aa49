// Records a region's call with the proof that it can be skipped, and replays it.
#include "native/replay/guarded_region.h"

#include "native/call/custom_node.h"
#include "native/replay/lazy_recording.h"
#include "native/tensor/python_api.h"

namespace finegrad::python {
namespace {

// Nothing unless finegrad holds them all.
std::optional<std::vector<Tensor>> inputs_of(const Survey& survey, const Bindings& bindings) {
  std::vector<Tensor> inputs;
  inputs.reserve(survey.tensors.size());
  for (const int32_t binding : survey.tensors) {
    const Tensor* tensor = peek(bindings[binding].ptr());
    if (tensor == nullptr) return std::nullopt;
    inputs.push_back(*tensor);
  }
  return inputs;
}

Bindings bound(const nb::object& roots) { return {roots, nb::borrow(known().global_hooks)}; }

}  // namespace

GuardedRegion::Made GuardedRegion::make(const Census& census, const nb::object& roots,
                                        const Passes& passes) {
  const WalkRoot starts[] = {{roots, "its arguments"},
                             {known().global_hooks, "global module hooks"}};
  Survey survey = walk(census, starts, /*within_call=*/true);
  if (survey.refusal) return {nullptr, {}, survey.refusal};
  Bindings bindings = std::exchange(survey.bindings, {});
  std::optional<std::vector<Tensor>> inputs = inputs_of(survey, bindings);
  if (!inputs) return {nullptr, {}, because("it reaches a tensor that finegrad cannot hold")};
  survey.functions.clear();
  survey.generators.clear();
  auto region = std::make_shared<GuardedRegion>(std::move(survey), *inputs, passes);
  return {std::move(region), {std::move(bindings), std::move(*inputs)}, nullptr};
}

GuardedRegion::GuardedRegion(Survey survey, std::span<const Tensor> inputs, const Passes& passes)
    : survey_(std::move(survey)), paths_(inputs, passes) {}

std::optional<GuardedRegion::Match> GuardedRegion::match(const nb::object& roots) const {
  Bindings bindings = bound(roots);
  if (survey_.guard.match(bindings)) return std::nullopt;
  std::optional<std::vector<Tensor>> inputs = inputs_of(survey_, bindings);
  if (!inputs || !paths_.accepts(*inputs)) return std::nullopt;
  return Match{std::move(bindings), std::move(*inputs)};
}

nb::object GuardedRegion::replay(const Match& match) const {
  if (is_tracing()) mark_site();
  std::optional<region::Region::Result> result = paths_.run(match.inputs);
  if (!result) return {};
  const std::shared_ptr<const ResultTemplate> shape = templates_[result->label];
  const nb::tuple outputs = nb::steal<nb::tuple>(to_python(std::move(result->outputs)));
  return shape->build(match.bindings, outputs).back();
}

GuardedRegion::Recorded GuardedRegion::record(const Match& match, const Census& census,
                                              bool is_lazy, const RegionRunner::Body& body) {
  const Modes before = modes;
  const int64_t custom_nodes = custom_nodes_made();
  region::PathRecorder recorder(match.inputs);
  const region::PathWatch inner_paths;
  LazyRecording lazy(is_lazy, census, survey_.guard, match.bindings);
  CensusTaker taker(nullptr, &census);
  Recorded recorded{body(), nullptr, nullptr};
  const std::shared_ptr<Census> ran = taker.finish();
  lazy.restore_functions();

  Reason& refusal = recorded.refusal;
  if (!ran) {
    refusal = census_cut_short();
  } else if (!census.covers(*ran)) {
    recorded.unforeseen = ran;
  } else if (inner_paths.saw_an_attempt()) {
    recorded.is_outdated = true;
  } else {
    TemplateMaker maker(survey_.guard, match.bindings);
    maker.add(recorded.result);
    refusal = recorder.refusal().empty() ? find_impurity(match, *ran) : because(recorder.refusal());
    if (!refusal) refusal = maker.refusal();
    if (modes.grad_enabled != before.grad_enabled || modes.default_float != before.default_float) {
      refusal = because("it leaves the gradient mode or the default dtype changed");
    } else if (custom_nodes_made() != custom_nodes) {
      refusal = because("it applies a custom Function, whose backward a path cannot guard");
    }
    if (!refusal) add_path(recorder, maker, recorded);
  }
  return recorded;
}

Reason GuardedRegion::find_impurity(const Match& match, const Census& ran) const {
  const std::vector<Change> changes = survey_.guard.changes(match.bindings);
  if (!changes.empty()) return because("it changes " + survey_.guard.describe(changes[0].position));
  const std::optional<std::vector<Tensor>> now = inputs_of(survey_, match.bindings);
  if (!now || !paths_.accepts(*now))
    return because("it changes more of an input than its elements");
  return survey_.find_unreached(ran);
}

void GuardedRegion::add_path(region::PathRecorder& recorder, TemplateMaker& maker,
                             Recorded& recorded) {
  std::optional<region::RecordedPath> path = recorder.finish(maker.outputs());
  if (!path) {
    recorded.refusal = because(recorder.refusal());
    return;
  }
  auto shape = std::make_shared<const ResultTemplate>(std::move(maker).finish());
  const auto is_same = [&](const auto& other) { return other->is_like(*shape); };
  const size_t label = std::ranges::find_if(templates_, is_same) - templates_.begin();
  if (label == templates_.size()) templates_.push_back(std::move(shape));
  recorded.is_outdated = !paths_.add(std::move(*path), label);
}

int GuardedRegion::traverse(visitproc visit, void* argument) const {
  int status = survey_.guard.traverse(visit, argument);
  for (const auto& shape : templates_) {
    if (status == 0) status = shape->traverse(visit, argument);
  }
  return status;
}

}  // namespace finegrad::python
