// A run is the additions to one buffer between two other uses of it. The terms of a short one are
// better as separate values, which fuse with what makes and reads them and need no zeros to start
// from. A long one goes in place, where its terms can be the lanes of one step.
#include <unordered_map>

#include "finegrad/plan/stages.h"

namespace finegrad::plan {
namespace {

constexpr size_t kShortSum = 3;
// A run is also short up to this length if no loop makes it, so that all its sites differ.
constexpr size_t kShortStraightSum = 8;
// Smaller parts of a buffer cost more to put together again than to add in place.
constexpr int64_t kSmallestPiece = 16;

struct Run {
  std::array<uint32_t, kShortStraightSum> sites;
  size_t length = 0;
  bool loops = false;
  bool in_place = false;

  void add(uint32_t site, bool can_be_a_value) {
    in_place |= !can_be_a_value || length == kShortStraightSum;
    if (in_place) return;
    loops |= std::find(sites.begin(), sites.begin() + length, site) != sites.begin() + length;
    sites[length++] = site;
    in_place = loops && length > kShortSum;
  }
};

bool can_be_a_value(const Trace& trace, const Instruction& instruction, const Access& target) {
  if (instruction.write != Write::Add && instruction.write != Write::Sum) return false;
  return trace.is_whole(target) ||
         (instruction.kind == Kind::Map && target.shift == kNoId &&
          target.layout->numel >= kSmallestPiece && !target.layout->may_overlap());
}

}  // namespace

std::vector<bool> choose_sums(Trace& trace) {
  std::vector<Id> run_of(trace.instructions.size(), kNoId);
  std::vector<Id> current(trace.buffers.size(), kNoId);
  std::vector<Run> runs;
  for (Id at = 0; at < trace.instructions.size(); ++at) {
    const Instruction& instruction = trace.instructions[at];
    for (const Access& access : trace.inputs(instruction)) current[access.buffer] = kNoId;
    for (const Access& access : trace.outputs(instruction)) {
      Id& run = current[access.buffer];
      if (instruction.write == Write::Store) {
        run = kNoId;
        continue;
      }
      if (run == kNoId) {
        run = static_cast<Id>(runs.size());
        runs.emplace_back();
      }
      run_of[at] = run;
      runs[run].add(instruction.site, can_be_a_value(trace, instruction, access));
    }
  }
  // Where most of a site's additions go in place, all do, which keeps its tasks alike.
  std::unordered_map<uint32_t, int64_t> votes;
  for (Id at = 0; at < run_of.size(); ++at) {
    if (run_of[at] != kNoId)
      votes[trace.instructions[at].site] += runs[run_of[at]].in_place ? 1 : -1;
  }
  std::vector<bool> in_place(run_of.size());
  for (Id at = 0; at < run_of.size(); ++at) {
    in_place[at] = run_of[at] != kNoId &&
                   (runs[run_of[at]].in_place || votes[trace.instructions[at].site] > 0);
  }
  return in_place;
}

}  // namespace finegrad::plan
