#include "finegrad/jit/replayed_backward.h"

#include "finegrad/autograd/grad.h"
#include "finegrad/jit/padding.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/record.h"
#include "finegrad/ops/views.h"
#include "finegrad/tensor/observer.h"
#include "finegrad/trace/portable.h"

namespace finegrad {
namespace {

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
  const Observed op("restore");
  for (const SavedBuffer& buffer : buffers_) {
    const std::byte* base =
        buffer.constant ? buffer.constant->data() : saved[buffer.location.base].view().data();
    exec::copy_from(buffer.location, base, buffer.dtype, buffer.size,
                    values.emplace_back(Storage::allocate(buffer.dtype, buffer.size))->data);
    if (op && buffer.size > 1) op.writes(View{values.back().get()});
  }
  if (op) op.reads(saved);
  return values;
}

std::optional<ReplayedBackward::Planned> ReplayedBackward::planned(
    const std::vector<bool>& choice) const {
  const auto found = plans_.find(choice);
  if (found == plans_.end() || !found->second.program || !found->second.guard())
    return std::nullopt;
  return Planned{found->second.program, found->second.reached};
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

RebuiltTape ReplayedBackward::rebuild(const FunctionContext& context,
                                      std::span<const Ref<Storage>> values) const {
  RebuiltTape tape;
  for (size_t i = 0; i < input_layouts_.size(); ++i)
    tape.sources.push_back(source_for(context, i, input_layouts_[i]));
  for (const Ref<Node>& node : image_.rebuild(tape.sources, values))
    tape.outputs.push_back(without_values({node, Layout::contiguous({node->size})}));
  return tape;
}

Tensors ReplayedBackward::sweep(const FunctionContext& context, std::span<const Tensor> seeds,
                                std::span<const Ref<Storage>> values) const {
  return rebuild(context, values).sweep(context, seeds);
}

Tensors ReplayedBackward::copies_of(std::span<const Tensor> seeds) {
  Tensors copies;
  for (const Tensor& seed : seeds) copies.push_back(seed.defined() ? clone(seed) : seed);
  return copies;
}

plan::Request ReplayedBackward::declare(Recorder& traced, size_t saved_count,
                                        std::span<const Ref<Storage>> values,
                                        std::span<const Tensor> seeds) const {
  plan::Request request;
  request.is_reverse_sweep = true;
  request.first_output = plan::kFirstInput + static_cast<Id>(saved_count);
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
  return request;
}

std::vector<bool> ReplayedBackward::ask_for(const Tensors& gradients, Recorder& traced,
                                            plan::Request& request) {
  std::vector<bool> reached;
  for (const Tensor& gradient : gradients) {
    reached.push_back(gradient.defined());
    if (gradient.defined()) request.outputs.push_back(traced.buffer_of(gradient.storage()));
  }
  return reached;
}

Guard ReplayedBackward::watch(const std::function<void()>& sweep) const {
  if (image_.has_custom_functions() && options_.watch_backward)
    return options_.watch_backward(sweep);
  sweep();
  return [] { return true; };
}

Tensors ReplayedBackward::trace(Plan& plan, const FunctionContext& context) {
  const std::vector<Ref<Storage>> values = restore(context.saved);
  const Tensors seeds = copies_of(context.grads);
  const Portable portable(options_.passes.portable);
  Recorder traced;
  plan::Request request = declare(traced, context.saved.size(), values, seeds);

  Tensors gradients;
  bool is_exact = true;
  Guard guard = watch([&] {
    const Padding padding(options_.has_only_own_derivatives);
    gradients = sweep(context, seeds, values);
    is_exact = padding.left_no_mark(gradients);
  });
  traced.stop();
  if (!is_exact) return sweep(context, seeds, values);
  if (!guard || !traced.refusal().empty()) return gradients;

  plan.reached = ask_for(gradients, traced, request);
  last_ = plan.program =
      plan::compile(std::move(traced.trace()), std::move(request), options_.passes);
  plan.guard = std::move(guard);
  return gradients;
}

std::vector<std::byte*> ReplayedBackward::bases_of(const FunctionContext& context) {
  std::vector<std::byte*> bases;
  for (const Tensor& saved : context.saved)
    bases.push_back(saved.defined() ? saved.view().data() : nullptr);
  for (const Tensor& seed : context.grads) {
    if (seed.defined()) bases.push_back(seed.view().data());
  }
  if (const Observed op("replay"); op) {
    op.touch(std::array{context.saved, context.grads}, Observer::Touch::Offer);
  }
  return bases;
}

Tensors ReplayedBackward::gradients_of(ProgramRun& run, const std::vector<bool>& reached) const {
  Tensors gradients(reached.size());
  for (size_t i = 0, next = 0; i < gradients.size(); ++i) {
    if (reached[i])
      gradients[i] = Tensor(Root::make(std::move(run.outputs[next++])), input_layouts_[i]);
  }
  return gradients;
}

std::optional<Tensors> ReplayedBackward::replay(const Plan& plan, const FunctionContext& context) {
  if (!plan.program || !plan.guard()) return std::nullopt;
  // Another thread may replace the plan while this one runs it.
  const std::shared_ptr<const plan::Program> program = last_ = plan.program;
  const std::vector<bool> reached = plan.reached;
  ProgramRun run(*program, bases_of(context), options_);
  if (run.miss) return std::nullopt;
  return gradients_of(run, reached);
}

bool ReplayedBackward::is_due(Plan& plan) {
  if (plan.rest-- > 0) return false;
  ++plan.failures;
  plan.rest =
      plan.failures <= kFreeAttempts ? 0 : int64_t{4} << std::min<int64_t>(plan.failures, 16);
  return true;
}

Tensors ReplayedBackward::backward(const FunctionContext& context) {
  refuse_replay("it runs the backward of an earlier call");
  Plan* plan = modes.grad_enabled ? nullptr : plan_for(plans_, context, context.needs_grad);
  if (std::optional<Tensors> gradients = plan != nullptr ? replay(*plan, context) : std::nullopt) {
    plan->failures = 0;
    return std::move(*gradients);
  }
  if (plan != nullptr && is_due(*plan)) return trace(*plan, context);
  return sweep(context, context.grads, restore(context.saved));
}

}  // namespace finegrad
