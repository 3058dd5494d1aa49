#include "finegrad/cuda/call_program.h"

#include "finegrad/plan/compile.h"

namespace finegrad::cuda {
namespace {

using Origin = TraceBuffer::Origin;

// For the first of several lanes that lie end to end in a new buffer.
Access add_buffer(Trace& trace, Origin origin, const plan::CallStep::Argument& like,
                  int64_t lanes) {
  const auto buffer = static_cast<Id>(trace.buffers.size());
  trace.buffers.push_back({origin, like.dtype, lanes * like.layout->numel, buffer});
  return {buffer, kNoId, 0, Layout::contiguous(like.layout->sizes), {}};
}

Access in_lane(Access access, int64_t lane) {
  access.offset = lane * access.layout->numel;
  return access;
}

void add(Trace& trace, Kind kind, size_t outputs, std::span<const Access> accesses) {
  trace.instructions.push_back({.kind = kind,
                                .first = static_cast<Id>(trace.accesses.size()),
                                .outputs = static_cast<Id>(outputs),
                                .inputs = static_cast<Id>(accesses.size() - outputs)});
  trace.accesses.insert(trace.accesses.end(), accesses.begin(), accesses.end());
}

}  // namespace

std::shared_ptr<const plan::Program> program_of(const plan::CallStep& step) {
  const auto results = std::span(step.arguments).first(step.outputs);
  Trace trace;
  trace.routines.push_back(step.routine);
  plan::Request request;
  std::vector<Access> inputs;
  std::vector<Access> outputs;
  for (const auto& argument : std::span(step.arguments).subspan(step.outputs)) {
    inputs.push_back(add_buffer(trace, Origin::Input, argument, step.lanes));
    request.inputs.push_back({{request.first_output++}});
  }
  for (const auto& argument : results) {
    outputs.push_back(add_buffer(trace, Origin::Result, argument, step.lanes));
    request.outputs.push_back(outputs.back().buffer);
  }
  for (int64_t lane = 0; lane < step.lanes; ++lane) {
    // The planner takes each output of a call for all of a new buffer.
    std::vector<Access> call;
    for (const auto& argument : results)
      call.push_back(add_buffer(trace, Origin::Result, argument, 1));
    for (const Access& input : inputs) call.push_back(in_lane(input, lane));
    add(trace, Kind::Call, step.outputs, call);
    for (size_t i = 0; i < step.outputs; ++i)
      add(trace, Kind::Map, 1, std::array{in_lane(outputs[i], lane), call[i]});
  }
  return plan::compile(std::move(trace), std::move(request), {.portable = true});
}

}  // namespace finegrad::cuda
