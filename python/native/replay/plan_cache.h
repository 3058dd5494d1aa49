// The plans of one function, and when it is worth recording another.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "native/replay/guarded_plan.h"

namespace finegrad::python {

// Spaces out attempts that do not pay: by 4 calls, then 32, 256 and so on.
class Backoff {
 public:
  Backoff(int free_attempts, int longest_wait) : free_(free_attempts), longest_(longest_wait) {}

  // Counts a call that found no plan, and says whether it may make an attempt.
  bool is_due();
  void fail();
  // An attempt that was counted as failed has paid after all.
  void repay();
  int failures() const { return failures_; }

 private:
  int pause() const;

  int free_;
  int longest_;
  int failures_ = 0;
  int wait_ = 0;
};

// What is known of the calls whose arguments look alike.
struct Habit {
  static constexpr int kLongestWait = 2048;

  std::shared_ptr<const Census> census;
  Backoff backoff = {0, kLongestWait};
  Reason reason;  // why the last recording was refused, or else why the last plan missed
  bool reason_is_refusal = false;
  int unsettled = 0;  // attempts in a row that showed only that the census was wrong
  int recordings = 0;
  bool is_lazy = false;     // its recordings keep numbers that leave tensors in the plan
  bool has_looked = false;  // the call after its last miss found no new path in a region
};

class PlanCache {
 public:
  struct Entry {
    std::shared_ptr<const GuardedPlan> plan;
    std::shared_ptr<Habit> habit;
    int unpaid_hits;  // until its recording has paid
    int credit;       // failed checks that it may still cost
  };
  using Entries = std::vector<std::shared_ptr<Entry>>;

  // The habit with this key, and whether it is new.
  std::pair<std::shared_ptr<Habit>, bool> habit(uint64_t key);
  // The plan used last comes first. A copy, because other threads run while a plan does.
  Entries plans_of(const Habit& habit) const;
  const Entries& entries() const { return entries_; }

  // Counts a call that found no plan, and says whether to record it.
  bool is_due(Habit& habit);
  // A recording counts as failed until its plan is used.
  void count_attempt(Habit& habit);
  void forgive_attempt(Habit& habit);
  void add(const std::shared_ptr<Habit>& habit, std::shared_ptr<const GuardedPlan> plan);
  void count_hit(const std::shared_ptr<Entry>& entry);
  void count_failed_check(const std::shared_ptr<Entry>& entry);
  // Drops plans that a better one is about to replace, and lets the next call record it.
  void supersede(const Entries& outdated);

 private:
  static constexpr int kCapacity = 32;
  static constexpr int kLongestWait = 64;

  std::unordered_map<uint64_t, std::shared_ptr<Habit>> habits_;
  Entries entries_;
  // These limit a function with many shapes: one that cannot replay, and one that fills the cache.
  Backoff backoff_ = {kCapacity, kLongestWait};
  int wait_after_eviction_ = 0;
};

}  // namespace finegrad::python
