// The planner and the offloader, on made-up steps whose memory is counted exactly.
#include <gmock/gmock.h>

#include <random>

#include "finegrad/tensor/error.h"
#include "finegrad/track/log.h"
#include "finegrad/track/offload/offloader.h"
#include "finegrad/track/offload/planner.h"

namespace finegrad::track {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// `kDrop` ends the program's own hold on a tensor. `kUse` unpacks a save, and releases it.
enum Verb : uint8_t { kMake, kSave, kDrop, kUse };
struct Action {
  Verb verb;
  size_t which;  // a save for kUse, else a tensor
};
struct Step {
  std::vector<int64_t> bytes;
  std::vector<Action> actions;
};

// Each tensor is saved when it is made, and dropped once the next is.
Step chain(const std::vector<int64_t>& bytes) {
  Step step{bytes, {}};
  for (size_t i = 0; i < bytes.size(); ++i) {
    step.actions.insert(step.actions.end(), {{kMake, i}, {kSave, i}});
    if (i > 0) step.actions.push_back({kDrop, i - 1});
  }
  step.actions.push_back({kDrop, bytes.size() - 1});
  for (size_t i = bytes.size(); i-- > 0;) step.actions.push_back({kUse, i});
  return step;
}

// Tensors are saved any number of times, and some are never dropped.
Step random_step(unsigned seed) {
  std::mt19937 random(seed);
  Step step;
  std::vector<size_t> held;
  size_t saves = 0;
  for (int turn = 0; turn < 150; ++turn) {
    const size_t choice = held.empty() ? 0 : random() % 3;
    const auto place = held.begin() + static_cast<int>(held.empty() ? 0 : random() % held.size());
    if (choice == 0 && held.size() < 5) {
      held.push_back(step.bytes.size());
      step.bytes.push_back(int64_t{1000} << random() % 12);
      step.actions.push_back({kMake, held.back()});
    } else if (choice == 1) {
      step.actions.push_back({kSave, *place});
      ++saves;
    } else {
      step.actions.push_back({kDrop, *place});
      held.erase(place);
    }
  }
  while (saves-- > 0) step.actions.push_back({kUse, saves});
  return step;
}

// Each action takes a millisecond.
Report tracked(const Step& step) {
  Log log;
  std::vector<int> holds(step.bytes.size());
  std::vector<size_t> saved;
  std::vector<int64_t> save_times;
  int64_t now = 0;
  const auto add_op = [&](Phase phase, uint64_t node, const std::vector<Id>& writes) {
    const Text module = phase == Phase::Forward ? 0 : kNone;
    log.add_op({now, now + 1, 0, node, 0, log.intern("op"), module, kNone, phase}, {}, writes);
  };
  for (const auto [verb, which] : step.actions) {
    now += 1'000'000;
    const size_t tensor = verb == kUse ? saved[which] : which;
    if (verb == kMake) {
      const TensorEvent event{{}, step.bytes[which], 0, log.intern("cpu"), Kind::Activation, true};
      add_op(Phase::Forward, 0, {log.add_tensor(&step.bytes[which], event)});
    } else if (verb == kSave) {
      saved.push_back(tensor);
      save_times.push_back(now);
      log.save(tensor, saved.size());
    } else if (verb == kUse) {
      log.unpack(which);
      add_op(Phase::Backward, which + 1, {});
    }
    holds[tensor] += verb == kMake || verb == kSave ? 1 : -1;
    if (holds[tensor] == 0) log.free(&step.bytes[tensor]);
    if (holds[tensor] > 0 && verb == kDrop) log.let_go(tensor);
  }
  Report report = analyse(log);
  for (TensorRecord& tensor : report.tensors) {
    for (SaveRecord& save : tensor.saves) save.time = save_times[save.order];
  }
  return report;
}

int64_t least_budget(const Report& report) {
  try {
    return plan_offload(report, 0).peak;
  } catch (const ValueError& error) {
    const std::string message = error.what();
    return std::stoll(message.substr(message.find_first_of("0123456789")));
  }
}

struct Outcome {
  int64_t in_use = 0, peak = 0;
  int departures = 0, late_returns = 0;
  std::vector<std::string> warnings;
};

struct Block {
  Block(Outcome& outcome, int64_t bytes) : outcome(outcome), bytes(bytes) {
    outcome.peak = std::max(outcome.peak, outcome.in_use += bytes);
  }
  Block(const Block&) = delete;
  ~Block() { outcome.in_use -= bytes; }

  Outcome& outcome;
  int64_t bytes;
};

// A disk so slow that no write ends until it is waited for.
struct SlowCargo : Cargo {
  SlowCargo(const std::shared_ptr<Block>& block, bool is_full)
      : block(block), outcome(block->outcome), bytes(block->bytes), is_full(is_full) {}

  bool is_unshared() override { return block.use_count() == 1; }
  void start_out() override { EXPECT_FALSE(std::exchange(has_started, true)); }
  bool is_out() override { return false; }
  void finish_out() override {
    if (is_full) fail("the disk is full");
    block.reset();
    ++outcome.departures;
  }
  void cancel_out() override {}
  void start_in() override { block = std::make_shared<Block>(outcome, bytes); }
  void finish_in() override {}

  std::shared_ptr<Block> block;
  Outcome& outcome;
  int64_t bytes;
  bool is_full, has_started = false;
};

Outcome run(const Step& step, const Schedule& schedule, int times = 1, bool is_full = false) {
  Outcome outcome;
  Offloader offloader(schedule, [&](const std::string& text) { outcome.warnings.push_back(text); });
  while (times-- > 0) {
    std::vector<std::shared_ptr<Block>> held(step.bytes.size());
    std::vector<std::pair<Ticket, std::shared_ptr<Block>>> saves;
    for (const Action action : step.actions) {
      const size_t i = action.which;
      if (action.verb == kMake) held[i] = std::make_shared<Block>(outcome, step.bytes[i]);
      if (action.verb == kDrop) held[i].reset();
      if (action.verb == kSave) {
        const Ticket ticket = offloader.on_save(held[i].get(), step.bytes[i], [&] {
          return std::make_unique<SlowCargo>(held[i], is_full);
        });
        saves.emplace_back(ticket, ticket.stash ? nullptr : held[i]);
      }
      if (action.verb == kUse) {
        const auto* cargo = static_cast<SlowCargo*>(saves[i].first.cargo());
        outcome.late_returns += cargo != nullptr && !cargo->block ? 1 : 0;
        offloader.on_unpack(saves[i].first);
        EXPECT_TRUE(cargo == nullptr || cargo->block);
        saves[i] = {};
      }
    }
  }
  return outcome;
}

TEST(Planner, MovesNothingIfTheStepFits) {
  const Schedule schedule = plan_offload(tracked(chain({10, 20, 30})), 60);
  EXPECT_EQ(schedule.tracked_peak, 60);
  EXPECT_THAT(schedule.tensors, ElementsAre());
}

TEST(Planner, ChoosesTheLargestBytesTimesIdleTime) {
  const Report report = tracked(chain({10, 1000, 1000, 1000, 1000, 1000, 1000, 1000}));
  EXPECT_THAT(plan_offload(report, 5010).tensors, ElementsAre(1, 2));
}

TEST(Planner, RefusesWhatIsImpossibleWithTheLeastThatIsNot) {
  const Report report = tracked(chain(std::vector<int64_t>(8, 100)));
  EXPECT_THAT([&] { plan_offload(report, 299); },
              ThrowsMessage<ValueError>(HasSubstr("possible is 300 bytes")));
  EXPECT_EQ(plan_offload(report, 300).peak, 300);
}

TEST(Offloader, KeepsEveryPossibleBudgetHoweverSlowTheDisk) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    const Step step = random_step(seed);
    const Report report = tracked(step);
    const int64_t least = least_budget(report), most = activation_peak(report);
    for (const int64_t budget : {least, (3 * least + most) / 4, (least + most) / 2, most}) {
      const Schedule schedule = plan_offload(report, budget);
      const Outcome outcome = run(step, schedule, 2);
      ASSERT_LE(schedule.peak, budget) << seed;
      ASSERT_LE(outcome.peak, budget) << seed;
      ASSERT_LE(outcome.departures, 2 * std::ssize(schedule.tensors)) << seed;
      ASSERT_EQ(outcome.in_use, 0) << seed;
    }
  }
}

TEST(Offloader, FetchesAheadOfReuse) {
  const Step step = chain(std::vector<int64_t>(20, 1000));
  const Outcome outcome = run(step, plan_offload(tracked(step), 10'000));
  EXPECT_EQ(outcome.departures, 10);
  EXPECT_EQ(outcome.late_returns, 0);
}

TEST(Offloader, MovesMoreInAStepThatSavesMore) {
  const Schedule schedule = plan_offload(tracked(chain(std::vector<int64_t>(20, 1000))), 10'000);
  EXPECT_LE(run(chain(std::vector<int64_t>(20, 2000)), schedule).peak, 12'000);
  EXPECT_LE(run(chain(std::vector<int64_t>(70, 1000)), schedule).peak, 11'000);
}

TEST(Offloader, ReturnsEveryTensorUnderAnotherStepsPlan) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    const Report other = tracked(random_step(seed + 1));
    const Outcome outcome = run(random_step(seed), plan_offload(other, least_budget(other)), 2);
    ASSERT_EQ(outcome.in_use, 0) << seed;
  }
}

TEST(Offloader, KeepsTensorsAndWarnsOnceIfThereIsNoRoom) {
  const Step step = chain(std::vector<int64_t>(20, 1000));
  const Outcome outcome = run(step, plan_offload(tracked(step), 10'000), 1, /*is_full=*/true);
  EXPECT_EQ(outcome.peak, 20'000);
  EXPECT_THAT(outcome.warnings, ElementsAre(HasSubstr("the disk is full. The tensor stays")));
}

}  // namespace
}  // namespace finegrad::track
