// Finds the lines whose time goes on PyTorch's cost for each op, and the functions that loop over
// them.
#include <algorithm>
#include <map>

#include "finegrad/track/analysis.h"

namespace finegrad::track {
namespace {

// Up to this many elements, PyTorch takes longer to start an op than to run it.
constexpr int64_t kTinyElements = 4096;

// How often a line must do each thing in a step to be named. Outside a loop of the user's, tiny ops
// are those of a small model's layers, and it takes far more.
constexpr int64_t kManyTinyOps = 32;
constexpr int64_t kManyTinyOpsWithoutLoop = 1000;
constexpr int64_t kManyScalarReads = 8;
constexpr int64_t kManyZeroFills = 8;

using Place = std::pair<Text, int32_t>;  // a file and a line in it

// Tells which loop is to blame for a line. That is the outermost around it, since one decorator
// there covers most. But the loops of the training itself are never to blame, and a function that
// drives the training is a last choice.
class Loops {
 public:
  explicit Loops(const Journal& journal) : lines_(journal.lines) {
    for (Id id : journal.training_lines) {
      for (; id != kNone; id = lines_[id].caller) {
        training_.emplace(lines_[id].file, lines_[id].loop);
        drivers_.emplace(lines_[id].file, lines_[id].function_line);
      }
    }
  }

  // The line in that loop's function; kNone if there is none.
  Id blamed_for(Id id) const {
    Id blamed = kNone;
    for (; id != kNone; id = lines_[id].caller) {
      const LineEvent& line = lines_[id];
      if (line.loop == 0 || training_.contains({line.file, line.loop})) continue;
      if (blamed == kNone || !drivers_.contains({line.file, line.function_line})) blamed = id;
    }
    return blamed;
  }

 private:
  const std::vector<LineEvent>& lines_;
  std::set<Place> training_, drivers_;
};

struct Tally {
  SlowLine found;
  int64_t tiny_ops_in_loops = 0;
  // Of the chains of calls that reach the line, and first of those through a loop. A line such as
  // `sum(f(x) for x in xs)` has both kinds.
  Id costliest = kNone;
  std::pair<bool, int64_t> rank{false, -1};
};

void count(const Journal::Op& op, SlowLine& line) {
  if (op.trait == Trait::Native) return;
  line.time += op.cost;
  if (op.trait == Trait::ScalarRead) {
    ++line.scalar_reads;
  } else if (op.trait == Trait::ZeroFill) {
    ++line.zero_fills;
    line.zero_fill_elements += op.elements;
  } else if (op.phase == Phase::Forward && op.elements <= kTinyElements) {
    ++line.tiny_ops;
  }
}

std::map<Place, Tally> tally_lines(const Journal& journal, const Origins& origins,
                                   const Loops& loops) {
  std::vector<SlowLine> chains(journal.lines.size());
  for (Id id = 0; id < journal.ops.size(); ++id) {
    const Journal::Op& op = journal.ops[id];
    const Id line = origins.line(id);
    if (line != kNone && op.phase != Phase::Optimizer) count(op, chains[line]);
  }
  std::map<Place, Tally> tallies;
  for (Id id = 0; id < chains.size(); ++id) {
    const SlowLine& chain = chains[id];
    Tally& tally = tallies[{journal.lines[id].file, journal.lines[id].number}];
    tally.found.tiny_ops += chain.tiny_ops;
    tally.found.scalar_reads += chain.scalar_reads;
    tally.found.zero_fills += chain.zero_fills;
    tally.found.zero_fill_elements += chain.zero_fill_elements;
    tally.found.time += chain.time;
    const bool in_loop = loops.blamed_for(id) != kNone;
    if (in_loop) tally.tiny_ops_in_loops += chain.tiny_ops;
    if (const std::pair rank(in_loop && chain.time > 0, chain.time); rank > tally.rank) {
      tally.costliest = id;
      tally.rank = rank;
    }
  }
  return tallies;
}

// Keeps the counts that are worth naming, and tells whether any is.
bool keep_findings(SlowLine& line, int64_t steps, int64_t tiny_ops_in_loops) {
  if (tiny_ops_in_loops < steps * kManyTinyOps && line.tiny_ops < steps * kManyTinyOpsWithoutLoop)
    line.tiny_ops = 0;
  if (line.scalar_reads < steps * kManyScalarReads) line.scalar_reads = 0;
  if (line.zero_fills < steps * kManyZeroFills ||
      line.zero_fill_elements <= line.zero_fills * kTinyElements) {
    line.zero_fills = line.zero_fill_elements = 0;
  }
  return line.tiny_ops + line.scalar_reads + line.zero_fills > 0;
}

}  // namespace

std::string SlowLine::finding() const {
  std::string text;
  const auto add = [&](int64_t count, std::string_view what) {
    if (count == 0) return;
    text.append(text.empty() ? "" : ", ").append(std::to_string(count)).append(what);
  };
  add(tiny_ops, " tiny ops");
  add(scalar_reads, " scalar reads");
  add(zero_fills, " zero gradients filled");
  if (zero_fills > 0)
    text += " (" + std::to_string(zero_fill_elements / zero_fills) + " elements each)";
  return text;
}

std::string SlowLine::advice() const {
  const std::string place = std::string(definition.file) + ":" + std::to_string(definition.number);
  if (function.empty()) {
    return "move the code at " + place + " into a function, and decorate that with @finegrad.jit";
  }
  return "decorate " + std::string(function) + " (" + place + ") with @finegrad.jit";
}

void find_slow_lines(const Journal& journal, const Origins& origins, Report& report) {
  int64_t total = 1;
  for (const Journal::Op& op : journal.ops) total += op.cost;
  const auto steps = std::max<int64_t>(1, std::ssize(report.step_ends));
  const auto text = [&](Text id) { return std::string_view((*journal.texts)[id]); };
  const Loops loops(journal);

  for (auto& entry : tally_lines(journal, origins, loops)) {
    SlowLine& slow = entry.second.found;
    const LineEvent& line = journal.lines[entry.second.costliest];
    const Id loop = loops.blamed_for(entry.second.costliest);
    if (!keep_findings(slow, steps, entry.second.tiny_ops_in_loops)) continue;
    const LineEvent& holder = loop == kNone ? line : journal.lines[loop];
    const int32_t top_level = loop == kNone ? line.number : holder.loop;
    slow.line = {text(line.file), line.number};
    slow.code = text(line.code);
    slow.share = static_cast<double>(slow.time) / static_cast<double>(total);
    slow.function = text(holder.function);
    slow.definition = {text(holder.file), slow.function.empty() ? top_level : holder.function_line};
    report.slow_lines.push_back(slow);
  }
  std::stable_sort(report.slow_lines.begin(), report.slow_lines.end(),
                   [](const SlowLine& a, const SlowLine& b) { return a.time > b.time; });
}

}  // namespace finegrad::track
