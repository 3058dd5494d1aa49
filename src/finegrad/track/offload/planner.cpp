// Greedy by bytes x idle time, in three rounds: moves whose transfers have time to spare, then
// moves that the step may have to wait for, then dropping those that later ones made needless.
#include "finegrad/track/offload/planner.h"

#include <algorithm>
#include <bit>

#include "finegrad/tensor/error.h"
#include "finegrad/track/offload/timeline.h"
#include "finegrad/track/units.h"

namespace finegrad::track {
namespace {

// How long a transfer is given, its wait in the queue included. A slower one makes the step wait.
int64_t transfer_time(int64_t bytes, std::string_view device) {
  constexpr int64_t kLatency = 200'000;
  return kLatency + bytes / (device == "cpu" ? 1 : 4);
}

struct Span {
  Tick from = 0, until = 0;
};

// The bytes in memory at each tick: a segment tree that adds over spans and finds their maxima.
class Load {
 public:
  explicit Load(const std::vector<int64_t>& bytes)
      : leaves_(static_cast<Tick>(std::bit_ceil(bytes.size()))),
        most_(2 * static_cast<size_t>(leaves_)),
        added_(most_.size()) {
    std::ranges::copy(bytes, most_.begin() + leaves_);
    for (size_t node = leaves_ - 1; node > 0; --node) refresh(node);
  }

  void add(Span span, int64_t bytes) { add(span, bytes, 1, {0, leaves_}); }
  int64_t most(Span span) const { return most(span, 1, {0, leaves_}); }
  int64_t most() const { return most_[1]; }

 private:
  static bool misses(Span span, Span node) {
    return std::max(span.from, node.from) >= std::min(span.until, node.until);
  }
  static bool covers(Span span, Span node) {
    return span.from <= node.from && node.until <= span.until;
  }
  static Span half(Span node, int which) {
    const Tick middle = node.from + (node.until - node.from) / 2;
    return which == 0 ? Span{node.from, middle} : Span{middle, node.until};
  }

  void refresh(size_t node) {
    most_[node] = std::max(most_[2 * node], most_[2 * node + 1]) + added_[node];
  }

  void add(Span span, int64_t bytes, size_t node, Span extent) {
    if (misses(span, extent)) return;
    if (covers(span, extent)) {
      most_[node] += bytes;
      added_[node] += bytes;
      return;
    }
    for (const int which : {0, 1}) add(span, bytes, 2 * node + which, half(extent, which));
    refresh(node);
  }

  int64_t most(Span span, size_t node, Span extent) const {
    if (misses(span, extent)) return INT64_MIN / 2;
    if (covers(span, extent)) return most_[node];
    return added_[node] + std::max(most(span, 2 * node, half(extent, 0)),
                                   most(span, 2 * node + 1, half(extent, 1)));
  }

  Tick leaves_;
  std::vector<int64_t> most_, added_;
};

struct Choice : Candidate {
  Span easy;  // what is left of its idle ticks once both transfers have had their time
  Span away;  // when the plan counts on its absence

  bool is_chosen() const { return away.from < away.until; }
};

Span easy_span(const Candidate& candidate, const std::vector<int64_t>& times, int64_t transfer) {
  const auto first = times.begin() + candidate.unshared, last = times.begin() + candidate.needed;
  const auto tick = [&](auto place) { return static_cast<Tick>(place - times.begin()); };
  const Tick gone = tick(std::lower_bound(first, last, *first + transfer));
  if (candidate.needed == candidate.freed) return {gone, candidate.needed};
  return {gone, std::max(tick(std::upper_bound(first, last, *last - transfer)) - 1, 0)};
}

std::vector<Choice> ranked(const Timeline& timeline, const Report& report) {
  std::vector<Choice> choices;
  for (const Candidate& candidate : timeline.candidates) {
    const int64_t transfer = transfer_time(candidate.bytes, report.device);
    choices.push_back({candidate, easy_span(candidate, timeline.times, transfer), {}});
  }
  std::ranges::stable_sort(choices, std::greater(), [&](const Choice& choice) {
    return idle_weight(report.tensors[choice.tensor]);
  });
  return choices;
}

void set_away(Choice& choice, Span away, Load& load) {
  load.add(choice.away, choice.bytes);
  choice.away = away;
  load.add(choice.away, -choice.bytes);
}

// Prefetching earlier only helps, so a return is put off no more than the budget demands.
Tick earliest_return(const Choice& choice, const Load& load, int64_t budget) {
  Tick low = std::max(choice.easy.until, choice.unshared), high = choice.needed;
  while (low < high) {
    const Tick middle = low + (high - low) / 2;
    if (load.most({middle, choice.needed}) > budget) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

void choose(std::vector<Choice>& choices, Load& load, int64_t budget) {
  for (Choice& choice : choices) {
    if (load.most(choice.easy) > budget) set_away(choice, choice.easy, load);
  }
  for (Choice& choice : choices) {
    if (load.most({choice.unshared, choice.needed}) <= budget) continue;
    set_away(choice, {choice.unshared, earliest_return(choice, load, budget)}, load);
  }
  for (auto choice = choices.rbegin(); choice != choices.rend(); ++choice) {
    if (load.most(choice->away) + choice->bytes <= budget) set_away(*choice, {}, load);
  }
}

int64_t least_budget(const Timeline& timeline) {
  Load load(timeline.peaks);
  for (const Candidate& candidate : timeline.candidates) {
    load.add({candidate.unshared, candidate.needed}, -candidate.bytes);
  }
  return std::max(load.most(), timeline.peak_before);
}

int64_t peak_of(const Timeline& timeline) {
  return std::max(Load(timeline.peaks).most(), timeline.peak_before);
}

// What the budget leaves once all that cannot move has had its share.
std::vector<int64_t> allowances(const Timeline& timeline, int64_t budget) {
  std::vector<int64_t> movable(timeline.peaks.size() + 1);
  for (const Candidate& candidate : timeline.candidates) {
    movable[candidate.saved] += candidate.bytes;
    movable[candidate.freed] -= candidate.bytes;
  }
  std::vector<int64_t> allowance;
  int64_t held = 0;
  for (size_t tick = 0; tick < timeline.peaks.size(); ++tick) {
    held += movable[tick];
    allowance.push_back(budget - std::max<int64_t>(timeline.peaks[tick] - held, 0));
  }
  return allowance;
}

void write_down(const std::vector<Choice>& choices, const Timeline& timeline, size_t tensors,
                Schedule& schedule) {
  std::vector<const Choice*> by_tensor(tensors);
  for (const Choice& choice : choices) {
    by_tensor[choice.tensor] = &choice;
    if (!choice.is_chosen()) continue;
    schedule.tensors.push_back(choice.tensor);
    schedule.bytes += choice.bytes;
  }
  schedule.saves = timeline.saves;
  for (size_t i = 0; i < schedule.saves.size(); ++i) {
    const Choice* choice = by_tensor[timeline.saved_tensors[i]];
    if (choice == nullptr) continue;
    PlannedSave& save = schedule.saves[i];
    save.is_movable = true;
    if (choice->is_chosen()) save.leaves = choice->unshared;
    if (choice->needed == choice->freed) continue;
    save.returns = choice->is_chosen() ? choice->away.until : choice->easy.until;
  }
}

void expect_whole_step(const Report& report) {
  if (report.truncated) {
    fail<ValueError>(
        "offload: expected the log of a whole step, but recording stopped at its cap. ",
        "Track less, or raise max_events");
  }
  if (std::ranges::none_of(report.ops, [](auto& op) { return op.phase == Phase::Backward; })) {
    fail<ValueError>("offload: expected the log of a whole step, but it has no backward pass. ",
                     "Track forward and backward together");
  }
}

}  // namespace

int64_t activation_peak(const Report& report) { return peak_of(timeline_of(report)); }

Schedule plan_offload(const Report& report, int64_t budget) {
  expect_whole_step(report);
  const Timeline timeline = timeline_of(report);
  if (const int64_t least = least_budget(timeline); budget < least) {
    fail<ValueError>("offload: the least budget that is possible is ", least, " bytes (",
                     format_bytes(least), "), but ", budget, " was given. That much is in use, ",
                     "or held by more than autograd, at one time. Raise the budget, or use a ",
                     "smaller batch");
  }
  std::vector<Choice> choices = ranked(timeline, report);
  Load load(timeline.peaks);
  choose(choices, load, budget);

  Schedule schedule;
  schedule.budget = budget;
  schedule.on_cpu = report.device == "cpu";
  schedule.tracked_peak = peak_of(timeline);
  schedule.peak = std::max(load.most(), timeline.peak_before);
  schedule.allowance = allowances(timeline, budget);
  write_down(choices, timeline, report.tensors.size(), schedule);
  return schedule;
}

std::string describe(const Schedule& schedule) {
  return "moves " + std::to_string(schedule.tensors.size()) + " of the saved tensors (" +
         format_bytes(schedule.bytes) + "), and activations then peak at " +
         format_bytes(schedule.peak) + " of " + format_bytes(schedule.tracked_peak);
}

}  // namespace finegrad::track
