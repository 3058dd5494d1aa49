#include "finegrad/region/path.h"

#include <algorithm>

namespace finegrad::region {
namespace {

// What an instruction costs in a batch besides its elements.
constexpr int64_t kInstructionWork = 4;

bool same_buffer(const Path& a, const Path& b, Id id, bool with_values) {
  if (id == kNoId) return true;
  const TraceBuffer& ours = a.trace.buffers[id];
  const TraceBuffer& theirs = b.trace.buffers[id];
  if (ours.origin != theirs.origin || ours.dtype != theirs.dtype || ours.size != theirs.size) {
    return false;
  }
  return !with_values || ours.origin != TraceBuffer::Origin::Constant ||
         std::ranges::equal(a.constant(id), b.constant(id));
}

// Routines and bounds are made anew for each trace, by code that the guard has shown to be the
// same.
bool same_instruction(const Path& a, const Path& b, Id at) {
  const Instruction& ours = a.trace.instructions[at];
  const Instruction& theirs = b.trace.instructions[at];
  if (ours.kind != theirs.kind || ours.op != theirs.op || ours.write != theirs.write ||
      ours.outputs != theirs.outputs) {
    return false;
  }
  return std::ranges::equal(
      a.accesses(ours), b.accesses(theirs), [&](const Access& x, const Access& y) {
        return x == y && same_buffer(a, b, x.buffer, ours.kind != Kind::Check);
      });
}

}  // namespace

Path::Path(Trace recorded, std::vector<Layout> input_layouts, std::vector<Id> output_buffers,
           size_t outcome_number)
    : trace(std::move(recorded)),
      inputs(std::move(input_layouts)),
      outputs(std::move(output_buffers)),
      outcome(outcome_number),
      first_write(trace.buffers.size(), kNoId) {
  for (Id at = 0; at < trace.instructions.size(); ++at) {
    const Instruction& instruction = trace.instructions[at];
    const std::span<const Access> all = accesses(instruction);
    for (const Access& output : all.first(instruction.outputs)) {
      first_write[output.buffer] = std::min(first_write[output.buffer], at);
    }
    work += kInstructionWork + (all.empty() ? 0 : all[0].layout->numel);
    if (instruction.kind == Kind::Check) {
      checks.push_back(at);
    } else if (instruction.kind == Kind::Product) {
      work += all[0].layout->numel * all[1].layout->sizes[1];
    } else if (instruction.kind == Kind::Call) {
      work += trace.routines[instruction.detail]->work();
      needs_host = needs_host || trace.routines[instruction.detail]->needs_host();
    }
  }
}

size_t common_checks(const Path& a, const Path& b) {
  size_t count = 0;
  while (count < std::min(a.checks.size(), b.checks.size()) &&
         std::ranges::equal(a.constant(a.expected(count)), b.constant(b.expected(count)))) {
    ++count;
  }
  return count;
}

bool part_at(const Path& a, const Path& b, size_t check) {
  if (check >= std::min(a.checks.size(), b.checks.size()) || a.checks[check] != b.checks[check] ||
      !(a.inputs == b.inputs)) {
    return false;
  }
  for (Id at = 0; at <= a.checks[check]; ++at) {
    if (!same_instruction(a, b, at)) return false;
  }
  return true;
}

}  // namespace finegrad::region
