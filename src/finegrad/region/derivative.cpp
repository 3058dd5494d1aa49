#include "finegrad/region/derivative.h"

#include "finegrad/autograd/grad.h"
#include "finegrad/jit/padding.h"
#include "finegrad/jit/rebuilt_tape.h"
#include "finegrad/ops/compose.h"
#include "finegrad/ops/create.h"
#include "finegrad/ops/memory_order.h"
#include "finegrad/ops/record.h"
#include "finegrad/ops/views.h"
#include "finegrad/region/lane_run.h"

namespace finegrad::region {
namespace {

constexpr size_t kMostChoices = 16;
constexpr int kMostRestarts = 64;

bool is_computed(const Path& path, Id buffer) {
  return buffer >= path.inputs.size() &&
         (path.first_write[buffer] != kNoId ||
          path.trace.buffers[buffer].origin != TraceBuffer::Origin::Constant);
}

// The forward pass has chosen the path. Checking again could choose another, by rounding.
std::shared_ptr<const Routine> without_checks(const Path& path, std::vector<Id> outputs,
                                              const Passes& passes) {
  Trace trace = path.trace;
  std::erase_if(trace.instructions, [](const Instruction& x) { return x.kind == Kind::Check; });
  const auto straight =
      std::make_shared<Path>(std::move(trace), path.inputs, std::move(outputs), 0);
  return as_routine(std::make_shared<PathTree>(straight, passes), 0);
}

}  // namespace

void Derivative::add(int64_t number, std::shared_ptr<const Path> path, PathTape tape) {
  reachable_.resize(path->inputs.size());
  for (const size_t input : tape.sources) {
    if (!reachable_[input]) sweeps_.clear();
    reachable_[input] = true;
  }
  ways_.emplace(number, Way{std::move(path), std::move(tape), nullptr});
}

std::vector<bool> Derivative::inputs_used(const Tensor& path) const {
  if (is_tracing()) return reachable_;
  std::vector<bool> used(reachable_.size());
  for (const size_t input : ways_.at(path.item<int64_t>()).tape.sources) used[input] = true;
  return used;
}

std::vector<Ref<Storage>> Derivative::saved_values(Way& way, std::span<const Tensor> inputs) const {
  const Path& path = *way.path;
  std::vector<Id> computed;
  std::vector<OutputSpec> specs;
  for (const Id id : way.tape.image.buffers()) {
    if (!is_computed(path, id)) continue;
    computed.push_back(id);
    specs.push_back({{path.trace.buffers[id].size}, path.trace.buffers[id].dtype});
  }
  Tensors results;
  if (!computed.empty()) {
    if (!way.recompute) way.recompute = without_checks(path, computed, passes_);
    results = run_routine(way.recompute, specs, inputs);
  }
  std::vector<Ref<Storage>> values;
  const Tensor* next = results.data();
  for (const Id id : way.tape.image.buffers()) {
    const TraceBuffer& buffer = path.trace.buffers[id];
    if (id < inputs.size()) {
      values.emplace_back(&copy_as(inputs[id], path.inputs[id], buffer.dtype).storage());
    } else if (is_computed(path, id)) {
      values.emplace_back(&next++->storage());
    } else {
      values.push_back(constant_storage(path.constant(id).data(), buffer.dtype, buffer.size));
    }
  }
  return values;
}

Tensors Derivative::sweep(const FunctionContext& context, std::span<const Tensor> operands) {
  const size_t count = context.needs_grad.size();
  Way& way = ways_.at(operands[count].item<int64_t>());
  const PathTape& tape = way.tape;
  RebuiltTape rebuilt{{}, std::vector<Ref<Node>>(count)};
  std::vector<Ref<Node>> sources;
  for (const size_t input : tape.sources) {
    rebuilt.sources[input] = source_for(context, input, way.path->inputs[input]);
    sources.push_back(rebuilt.sources[input]);
  }
  Tensors given(context.grads.size());
  for (size_t i = 0, next = count + 1; i < given.size(); ++i) {
    if (context.grads[i].defined()) given[i] = operands[next++];
  }
  Tensors seeds;
  for (Ref<Node>& node : tape.image.rebuild(sources, saved_values(way, operands.first(count)))) {
    const Placement& place = tape.results[seeds.size()];
    rebuilt.outputs.push_back(without_values({std::move(node), place.layout, place.offset}));
    seeds.push_back(given[tape.outputs[seeds.size()]]);
  }
  return rebuilt.sweep(context, seeds);
}

Tensors Derivative::record(Sweeps& sweeps, const FunctionContext& context,
                           std::span<const Tensor> operands) {
  Tensors copies;
  for (const Tensor& x : operands) copies.push_back(contiguous_copy(x));
  const Padding serves_exact_sweeps_too(false);

  PathRecorder recorder(copies);
  Tensors gradients = sweep(context, copies);
  Tensors outputs;
  std::vector<bool> reached;
  for (size_t i = 0; i < gradients.size(); ++i) {
    reached.push_back(gradients[i].defined());
    if (!sweeps.gives[i]) continue;
    const Layout& layout = ways_.begin()->second.path->inputs[i];
    const DType dtype = operands[i].dtype();
    outputs.push_back(reached[i] ? copy_as(gradients[i], layout, dtype)
                                 : Tensor(Root::make(zero_storage(dtype, layout->numel)), layout));
  }
  const int64_t position = std::ranges::find(sweeps.reached, reached) - sweeps.reached.begin();
  if (position == std::ssize(sweeps.reached)) sweeps.reached.push_back(reached);
  outputs.push_back(constant(position, DType::Int64));
  std::optional<RecordedPath> path = recorder.finish(outputs);
  // These paths are out of date once a region inside them has more of its own.
  if (!path || !sweeps.paths.add(std::move(*path), 0)) {
    sweeps.paths = PathSet(passes_);
    ++sweeps.restarts;
  }
  return gradients;
}

Tensors Derivative::replayed(const Sweeps& sweeps, Tensors outputs) {
  std::span<const std::vector<bool>> possible = sweeps.reached;
  if (possible.size() > 1 && !Padding::request()) {
    possible = possible.subspan(outputs.back().item<int64_t>(), 1);
  }
  Tensors gradients(sweeps.gives.size());
  Tensor* next = outputs.data();
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!sweeps.gives[i]) continue;
    const auto reaches = [&](const std::vector<bool>& inputs) { return inputs[i]; };
    if (std::ranges::any_of(possible, reaches)) gradients[i] = std::move(*next);
    ++next;
  }
  return gradients;
}

Tensors Derivative::backward(const FunctionContext& context) {
  Tensors operands(context.saved.begin(), context.saved.end());
  // A call has no edge to what only other paths use, and shares their sweeps all the same.
  std::vector<bool> gives = reachable_;
  for (size_t i = 0; i < gives.size(); ++i) {
    if (context.edges[i].node && !context.needs_grad[i]) gives[i] = false;
  }
  std::vector<bool> choice = gives;
  for (const Tensor& seed : context.grads) {
    choice.push_back(seed.defined());
    if (seed.defined()) operands.push_back(seed);
  }
  if (modes.grad_enabled || (sweeps_.size() == kMostChoices && !sweeps_.contains(choice))) {
    return sweep(context, operands);
  }
  std::shared_ptr<Sweeps>& entry = sweeps_[choice];
  if (!entry) entry = std::make_shared<Sweeps>(Sweeps{PathSet(passes_), gives, {}});
  // An op that the host runs may let another thread add a path.
  const std::shared_ptr<Sweeps> sweeps = entry;
  if (std::optional<PathSet::Result> result = sweeps->paths.run(operands)) {
    return replayed(*sweeps, std::move(result->outputs));
  }
  const bool is_closed = sweeps->restarts == kMostRestarts || sweeps->paths.is_full();
  return is_closed ? sweep(context, operands) : record(*sweeps, context, operands);
}

}  // namespace finegrad::region
