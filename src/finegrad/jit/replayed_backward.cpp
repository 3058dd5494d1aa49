#include "finegrad/jit/replayed_backward.h"

#include "finegrad/autograd/grad.h"
#include "finegrad/jit/padding.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/record.h"
#include "finegrad/ops/views.h"
#include "finegrad/plan/compile.h"
#include "finegrad/trace/portable.h"

namespace finegrad {
namespace {

// A Jacobian asks for one output at a time, and each choice would have a plan.
constexpr size_t kMostPlans = 16;
// A host may need this many traced sweeps before it can guard one.
constexpr int64_t kFreeAttempts = 3;

}  // namespace

ReplayedBackward::ReplayedBackward(TapeImage image, std::vector<SavedBuffer> buffers,
                                   std::vector<Layout> input_layouts, ReplayOptions options)
    : image_(std::move(image)),
      buffers_(std::move(buffers)),
      input_layouts_(std::move(input_layouts)),
      options_(std::move(options)) {}

// Copies, so that the rebuilt tape owns what it saves.
std::vector<Ref<Storage>> ReplayedBackward::restore(std::span<const Tensor> saved) const {
  std::vector<Ref<Storage>> values;
  values.reserve(buffers_.size());
  for (const SavedBuffer& buffer : buffers_) {
    const std::byte* base =
        buffer.constant ? buffer.constant->data() : saved[buffer.location.base].view().data();
    exec::copy_from(buffer.location, base, buffer.dtype, buffer.size,
                    values.emplace_back(Storage::allocate(buffer.dtype, buffer.size))->data);
  }
  return values;
}

std::vector<Ref<Node>> ReplayedBackward::unfold(Node& hub) const {
  Tensors saved;
  for (const Saved& values : hub.saved())
    saved.emplace_back(Root::make(values.storage), values.layout, values.offset);
  std::vector<Ref<Node>> sources;
  for (const Edge& edge : hub.edges()) {
    const bool is_whole =
        !edge.lineage && edge.offset == 0 && edge.node->size == edge.layout->extent;
    sources.push_back(is_whole ? edge.node : relay_node(edge.layout, edge.node->dtype, edge));
  }
  return image_.rebuild(sources, restore(saved));
}

Tensors ReplayedBackward::sweep(const FunctionContext& context, std::span<const Tensor> seeds,
                                std::span<const Ref<Storage>> values) const {
  const bool create_graph = modes.grad_enabled;
  std::vector<Ref<Node>> sources;
  std::vector<Ref<Node>> asked;
  for (size_t i = 0; i < input_layouts_.size(); ++i) {
    const Edge& edge = context.edges[i];
    sources.push_back(
        relay_node(input_layouts_[i], edge.node->dtype, create_graph ? edge : Edge{}));
    if (context.needs_grad[i]) asked.push_back(sources.back());
  }
  Tensors outputs;
  for (Ref<Node>& node : image_.rebuild(sources, values)) {
    // A sweep reads an output's node and shape, never its values.
    const Layout layout = Layout::contiguous({node->size});
    Ref<Storage> nothing = Storage::allocate(node->dtype, 0);
    outputs.emplace_back(Root::make(std::move(nothing), std::move(node)), layout);
  }
  Tensors found = leaf_gradients(outputs, asked, seeds, {.create_graph = create_graph});
  Tensors gradients(sources.size());
  for (size_t i = 0, next = 0; i < gradients.size(); ++i) {
    if (context.needs_grad[i]) gradients[i] = std::move(found[next++]);
  }
  return gradients;
}

// The program's inputs are the function's saved tensors, then the seeds.
Tensors ReplayedBackward::trace(Plan& plan, const FunctionContext& context) {
  const std::vector<Ref<Storage>> values = restore(context.saved);
  Tensors seeds;
  for (const Tensor& seed : context.grads) seeds.push_back(seed.defined() ? clone(seed) : seed);

  plan::Request request;
  request.is_reverse_sweep = true;
  request.first_output = plan::kFirstInput + static_cast<Id>(context.saved.size());
  const Portable portable(options_.passes.portable);
  Recorder traced;
  for (size_t i = 0; i < values.size(); ++i) {
    const SavedBuffer& buffer = buffers_[i];
    traced.declare(*values[i],
                   buffer.constant ? TraceBuffer::Origin::Constant : TraceBuffer::Origin::Input);
    if (buffer.constant) continue;
    request.inputs.push_back({buffer.location, !buffer.in_arena});
    request.inputs.back().location.base += plan::kFirstInput;
  }
  for (const Tensor& seed : seeds) {
    if (!seed.defined()) continue;
    traced.declare(seed.storage(), TraceBuffer::Origin::Input);
    request.inputs.push_back({{request.first_output++}});
  }

  Tensors gradients;
  bool is_exact = true;
  const auto run = [&] {
    const Padding padding(options_.has_only_own_derivatives);
    gradients = sweep(context, seeds, values);
    is_exact = padding.left_no_mark(gradients);
  };
  Guard guard = [] { return true; };
  if (image_.has_custom_functions() && options_.watch_backward) {
    guard = options_.watch_backward(run);
  } else {
    run();
  }
  traced.stop();
  if (!is_exact) return sweep(context, seeds, values);
  if (!guard || !traced.refusal().empty()) return gradients;

  plan.reached.clear();
  for (const Tensor& gradient : gradients) {
    plan.reached.push_back(gradient.defined());
    if (gradient.defined()) request.outputs.push_back(traced.buffer_of(gradient.storage()));
  }
  last_ = plan.program =
      plan::compile(std::move(traced.trace()), std::move(request), options_.passes);
  plan.guard = std::move(guard);
  return gradients;
}

std::optional<Tensors> ReplayedBackward::replay(const Plan& plan, const FunctionContext& context) {
  if (!plan.program || !plan.guard()) return std::nullopt;
  std::vector<std::byte*> inputs;
  for (const Tensor& saved : context.saved) inputs.push_back(saved.view().data());
  for (const Tensor& seed : context.grads) {
    if (seed.defined()) inputs.push_back(seed.view().data());
  }
  // Another thread may replace the plan while this one runs it.
  const std::shared_ptr<const plan::Program> program = last_ = plan.program;
  const std::vector<bool> reached = plan.reached;
  ProgramRun run(*program, inputs, options_);
  if (run.miss) return std::nullopt;
  Tensors gradients(reached.size());
  for (size_t i = 0, next = 0; i < gradients.size(); ++i) {
    if (reached[i])
      gradients[i] = Tensor(Root::make(std::move(run.outputs[next++])), input_layouts_[i]);
  }
  return gradients;
}

Tensors ReplayedBackward::backward(const FunctionContext& context) {
  refuse_replay("it runs the backward of an earlier call");
  std::vector<bool> choice = context.needs_grad;
  for (const Tensor& seed : context.grads) choice.push_back(seed.defined());
  if (modes.grad_enabled || (plans_.size() == kMostPlans && !plans_.contains(choice))) {
    return sweep(context, context.grads, restore(context.saved));
  }
  Plan& plan = plans_[choice];
  if (std::optional<Tensors> gradients = replay(plan, context)) {
    plan.failures = 0;
    return std::move(*gradients);
  }
  if (plan.rest-- > 0) return sweep(context, context.grads, restore(context.saved));
  ++plan.failures;
  plan.rest =
      plan.failures <= kFreeAttempts ? 0 : int64_t{4} << std::min<int64_t>(plan.failures, 16);
  return trace(plan, context);
}

}  // namespace finegrad
