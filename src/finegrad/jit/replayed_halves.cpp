// The backward of a replayed call as two plans, for split passes.
//
// One sweep in two halves is traced twice over. What its first half leaves for the second stays in
// the first plan's arena, which is one more input of the second.
#include <unordered_set>

#include "finegrad/autograd/sweep.h"
#include "finegrad/jit/padding.h"
#include "finegrad/jit/replayed_backward.h"

namespace finegrad {
namespace {

// The inputs that are asked for, those of the first half before the others.
std::vector<size_t> in_order_of_halves(const std::vector<bool>& asked,
                                       const std::vector<bool>& later) {
  std::vector<size_t> order;
  for (const bool half : {false, true}) {
    for (size_t i = 0; i < asked.size(); ++i) {
      if (asked[i] && later[i] == half) order.push_back(i);
    }
  }
  return order;
}

// What the second half reads and the forward pass did not leave as it is, each storage once.
std::vector<Ref<Storage>> carried_by(const Sweep& sweep, std::span<const Ref<Storage>> values) {
  std::unordered_set<const Storage*> seen;
  for (const Ref<Storage>& value : values) {
    if (value->version == 0) seen.insert(value.get());
  }
  std::vector<Ref<Storage>> carried;
  for (const Sweep::Held& held : sweep.held()) {
    if (seen.insert(held.view.storage).second) carried.emplace_back(held.view.storage);
  }
  return carried;
}

bool may_miss(const Trace& trace) {
  return std::ranges::any_of(trace.instructions, [](const Instruction& instruction) {
    return instruction.kind != Kind::Map && instruction.kind != Kind::Product;
  });
}

// Which of its bases a program is asked to read.
std::vector<bool> bases_read(const Trace& trace, const plan::Request& request) {
  std::vector<bool> read(request.first_output);
  const auto mark = [&](Id id) {
    if (id == kNoId || trace.buffers[id].origin != TraceBuffer::Origin::Input) return;
    read[request.inputs[trace.buffers[id].index].location.base] = true;
  };
  for (const Access& access : trace.accesses) {
    mark(access.buffer);
    mark(access.shift);
  }
  for (const Id output : request.outputs) mark(output);
  return read;
}

}  // namespace

// Both halves run at once, so that one guard covers them.
Tensors ReplayedBackward::trace_halves(Halves& plan, const FunctionContext& context,
                                       const std::vector<bool>& later) {
  const std::vector<Ref<Storage>> values = restore(context.saved);
  const Tensors seeds = copies_of(context.grads);
  const std::vector<size_t> order = in_order_of_halves(context.needs_grad, later);
  const auto by_input = [&](Tensors found) {
    Tensors gradients(later.size());
    for (size_t i = 0; i < order.size(); ++i) gradients[order[i]] = std::move(found[i]);
    return gradients;
  };

  Halves made;
  Recorder first;
  std::optional<Recorder> second;
  plan::Request first_request = declare(first, context.saved.size(), values, seeds);
  plan::Request second_request;
  Tensors gradients;
  bool is_exact = true;
  made.guard = watch([&] {
    const Padding padding(options_.has_only_own_derivatives);
    const RebuiltTape tape = rebuild(context, values);
    std::vector<Ref<Node>> leaves;
    for (const size_t i : order) leaves.push_back(tape.sources[i]);
    const std::vector<Edge> asked = whole_leaves(leaves);
    Sweep halves(tape.outputs, asked, {});
    gradients =
        by_input(halves.run_first_half(seeds, order.size() - std::ranges::count(later, true)));
    is_exact = padding.left_no_mark(gradients);
    made.reached = ask_for(gradients, first, first_request);
    const std::vector<Ref<Storage>> carried = carried_by(halves, values);
    for (const Ref<Storage>& storage : carried)
      first_request.kept.push_back(first.buffer_of(*storage));
    first.stop();

    second_request = declare(second.emplace(), context.saved.size(), values, {});
    for (const Ref<Storage>& storage : carried)
      second->declare(*storage, TraceBuffer::Origin::Input);
    const Tensors others = by_input(halves.run_second_half());
    is_exact = is_exact && padding.left_no_mark(others);
    made.second_reached = ask_for(others, *second, second_request);
    second->stop();
    for (size_t i = 0; i < others.size(); ++i) {
      if (later[i]) gradients[i] = others[i];
    }
  });
  if (!is_exact) return sweep(context, seeds, values);
  if (!made.guard || !first.refusal().empty() || !second->refusal().empty()) return gradients;

  made.program = plan::compile(std::move(first.trace()), std::move(first_request), options_.passes);
  const Id arena = second_request.first_output++;
  for (const plan::Location& kept : made.program->kept)
    second_request.inputs.push_back({{arena, kept.offset, kept.pitch}, false});
  made.may_miss = image_.has_custom_functions() || may_miss(second->trace());
  std::vector<bool> read = bases_read(second->trace(), second_request);
  made.second =
      plan::compile(std::move(second->trace()), std::move(second_request), options_.passes);
  for (const plan::Transfer& copied : made.second->copies_in) read[copied.base] = true;
  for (size_t i = 0; i < context.saved.size() && !made.may_miss; ++i) {
    if (!read[plan::kFirstInput + i]) made.unread.push_back(i);
  }
  made.failures = plan.failures;
  made.rest = plan.rest;
  plan = std::move(made);
  return gradients;
}

std::optional<Tensors> ReplayedBackward::replay_halves(const Halves& plan,
                                                       const FunctionContext& context,
                                                       Postponed& rest) {
  if (!plan.program || !plan.guard()) return std::nullopt;
  // The second half needs this very plan, whatever has replaced it by then.
  const Halves halves = plan;
  last_ = halves.program;
  ProgramRun run(*halves.program, bases_of(context), options_);
  if (run.miss) return std::nullopt;

  rest.unread = halves.unread;
  rest.kept = {whole(run.arena)};
  if (halves.may_miss)
    rest.kept.insert(rest.kept.end(), context.grads.begin(), context.grads.end());
  rest.finish = [this, halves](const FunctionContext& others) {
    if (halves.guard()) {
      ProgramRun second(*halves.second,
                        bases_of({others.grads.first(1), others.saved, others.needs_grad}),
                        options_);
      if (!second.miss) return gradients_of(second, halves.second_reached);
    }
    return sweep(others, others.grads.subspan(1), restore(others.saved));
  };
  return gradients_of(run, halves.reached);
}

Tensors ReplayedBackward::first_half(const FunctionContext& context, const std::vector<bool>& later,
                                     Postponed& rest) {
  std::vector<bool> choice = context.needs_grad;
  choice.insert(choice.end(), later.begin(), later.end());
  Halves* plan = plan_for(halves_, context, std::move(choice));
  if (plan == nullptr) return backward(context);
  if (std::optional<Tensors> gradients = replay_halves(*plan, context, rest)) {
    plan->failures = 0;
    return std::move(*gradients);
  }
  if (is_due(*plan)) return trace_halves(*plan, context, later);
  return sweep(context, context.grads, restore(context.saved));
}

}  // namespace finegrad
