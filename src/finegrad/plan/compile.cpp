#include "finegrad/plan/compile.h"

#include <unordered_map>

#include "finegrad/plan/stages.h"

namespace finegrad::plan {
namespace {

// Batching keeps the values of all lanes alive at once. Past this size, it is given up if the
// recorded order needs much less.
constexpr int64_t kLargeArena = int64_t{1} << 30;

Transfer transfer(const Graph& graph, Id base, const Place& start, int64_t size) {
  const Value& value = graph.values[start.value];
  Location location = value.location;
  location.offset += start.offset * location.pitch;
  return {base, value.dtype, size, location};
}

void describe_memory(Graph& graph, const Request& request, Program& program) {
  for (const auto& [value, base] : graph.copied_inputs) {
    program.copies_in.push_back(transfer(graph, base, {value}, graph.values[value].size));
  }
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    const Transfer out = transfer(graph, request.first_output + static_cast<Id>(i),
                                  graph.outputs[i], program.outputs[i].size);
    if (out.location.base != out.base && out.size != 0) program.copies_out.push_back(out);
  }
  for (const Place& start : graph.kept)
    program.kept.push_back(transfer(graph, kArena, start, 0).location);
  program.arena_constants = std::move(graph.arena_constants);
  program.constants = std::move(graph.constants);
}

}  // namespace

std::shared_ptr<const Program> compile(Trace trace, Request request, const Passes& passes) {
  auto program = std::make_shared<Program>();
  if (passes.portable) program->source = std::make_shared<Source>(Source{trace, request});
  for (const Id buffer : request.outputs) {
    program->outputs.push_back({trace.buffers[buffer].dtype, trace.buffers[buffer].size});
  }
  std::unordered_map<uint32_t, Program::Tally> tallies;
  for (const Instruction& instruction : trace.instructions)
    ++tallies[instruction.place].instructions;

  if (passes.regroup) regroup(trace, request);
  Builder builder;
  Graph& graph = builder.graph;
  rename(std::move(trace), request, passes.rename, builder);
  prune(graph);
  if (passes.lay_out) stage_inputs(builder);
  fuse(graph, passes.fuse);

  Schedule steps;
  const auto arrange = [&](bool batch) {
    steps = schedule(graph, batch, request.is_reverse_sweep);
    if (passes.lay_out) drop_fills(graph, steps);
    return program->arena_bytes = lay_out(graph, steps, passes.lay_out, request.is_reverse_sweep);
  };
  if (const int64_t batched = arrange(passes.batch); batched > kLargeArena && passes.batch) {
    if (arrange(false) > batched / 4) arrange(true);
  }
  for (const Batch& batch : steps) ++tallies[graph.tasks[batch.lanes[0]].place].batches;
  if (passes.lay_out) peel(graph, steps);
  lower(graph, steps, request, *program);
  describe_memory(graph, request, *program);

  for (const auto& [place, tally] : tallies) {
    program->tallies.push_back({place, tally.instructions, tally.batches});
  }
  return program;
}

}  // namespace finegrad::plan
