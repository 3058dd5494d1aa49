#include "finegrad/jit/call_plan.h"

#include "finegrad/ops/views.h"
#include "finegrad/ops/write.h"
#include "finegrad/tensor/observer.h"

namespace finegrad {
namespace {

// Where one of a call's storages lies in this replay.
struct Window {
  Ref<Storage> storage;
  int64_t start;
  int64_t size;

  Tensor flat(int64_t from, int64_t count) const {
    return {Root::make(storage), Layout::contiguous({count}), start + from};
  }
};

}  // namespace

std::string_view CallPlan::objection(std::span<const Tensor> arguments) const {
  if (arguments.size() != inputs.size()) return "the number of input tensors has changed";
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& given = arguments[i];
    const Input& input = inputs[i];
    if (given.dtype() != input.dtype) return "an input's dtype has changed";
    if (!(given.layout() == input.layout)) return "an input's shape or strides have changed";
    if (given.requires_grad() != input.requires_grad) return "an input's requires_grad has changed";
    if (input.written == kNoId) continue;
    if (given.requires_grad() && given.root().node->is_read_only() != input.read_only) {
      return "an input that is written in place has become a leaf, or is no longer one";
    }
    for (const Tensor& other : arguments) {
      if (&other != &given && given.view().array().overlaps(other.view().array()))
        return "an input that is written in place overlaps another";
    }
  }
  return {};
}

bool CallPlan::accepts(std::span<const Tensor> arguments) {
  const std::string_view reason = objection(arguments);
  if (!reason.empty()) last_miss = {std::string(reason)};
  return reason.empty();
}

std::optional<std::vector<Tensor>> CallPlan::run(std::span<const Tensor> arguments) {
  if (!accepts(arguments)) return std::nullopt;
  std::vector<std::byte*> bases;
  for (const Tensor& argument : arguments) bases.push_back(argument.view().data());
  const Observed op("replay");
  if (op) op.touch(arguments, Observer::Touch::Offer);
  const ProgramRun result(*program, bases, options);
  if (result.miss) {
    last_miss = *result.miss;
    return std::nullopt;
  }
  return dress(arguments, result.arena, result.outputs,
               [](const Tensor& input, const Tensor& values) { assign(input, values); });
}

std::vector<Tensor> CallPlan::dress(std::span<const Tensor> arguments, const Ref<Storage>& arena,
                                    std::span<const Ref<Storage>> computed,
                                    void (*write)(const Tensor&, const Tensor&)) const {
  std::vector<Window> windows;
  for (const Tensor& argument : arguments)
    windows.push_back({Ref(&argument.storage()), argument.offset(), argument.layout()->extent});
  for (const Ref<Storage>& output : computed) windows.push_back({output, 0, output->size});

  // A call may turn gradients on for itself, so its histories do not depend on the mode outside.
  const GradMode recorded(true);
  Tensors made;
  for (const RootRecord& root : roots) {
    made.push_back(windows[root.storage].flat(root.start, root.size));
    made.back().root().kind = root.kind;
  }
  for (const Part& part : parts) {
    Tensors operands;
    Tensors values;
    Tensors saved = {whole(arena)};
    for (const Id input : part.inputs) operands.push_back(arguments[input]);
    for (const Id root : part.roots) values.push_back(made[root]);
    for (const Id storage : part.saved)
      saved.push_back(windows[storage].flat(0, windows[storage].size));
    values = record_function(part.backward, operands, values, saved);
    for (size_t i = 0; i < values.size(); ++i) {
      if (values[i].requires_grad()) values[i].root().node->extend().payload = part.folds[i];
      made[part.roots[i]] = values[i];
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].written == kNoId) continue;
    const Tensor values(Ref(&made[inputs[i].written].root()), inputs[i].layout);
    const GradMode with_history(values.requires_grad());
    write(arguments[i], values);
    // Other outputs may have been computed from the new values, which is known of that node.
    Root& root = arguments[i].root();
    if (values.requires_grad() && root.node->size == values.root().node->size &&
        root.origin + arguments[i].offset() == 0 && !arguments[i].lineage()) {
      root.node = values.root().node;
    }
  }

  Tensors results;
  results.reserve(outputs.size());
  for (const Output& output : outputs) {
    const bool given = output.root < inputs.size();
    const size_t own = output.root - inputs.size();
    int64_t offset = output.offset + windows[given ? output.root : roots[own].storage].start;
    if (output.shift != kNoId) offset += Shift{windows[output.shift].storage}.value();
    const Tensor& base = given ? arguments[output.root] : made[own];
    results.emplace_back(Ref(&base.root()), output.layout, offset,
                         output.lineage ? output.lineage : base.lineage());
  }
  return results;
}

PlanSummary CallPlan::backward_summary() const {
  PlanSummary total;
  for (const Part& part : parts) {
    if (part.backward->program() == nullptr) continue;
    const PlanSummary summary = summarise(*part.backward->program());
    total.ops += summary.ops;
    total.steps += summary.steps;
  }
  return total;
}

std::string CallPlan::describe() const {
  std::string text = "forward: " + plan::describe(*program);
  for (const Part& part : parts) {
    if (part.backward->program() != nullptr)
      text += "backward: " + plan::describe(*part.backward->program());
  }
  return text;
}

}  // namespace finegrad
