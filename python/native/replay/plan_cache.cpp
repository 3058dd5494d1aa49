// Bounds the plans kept and the time spent on recordings that are never replayed.
#include "native/replay/plan_cache.h"

namespace finegrad::python {
namespace {

constexpr size_t kMostHabits = 256;
constexpr size_t kMostPlansOfHabit = 8;
// A recording costs several eager calls. Where they keep being needed, one hit does not pay for
// one.
constexpr int kCheapRecordings = 8;
constexpr int kHitsPerRecording = 8;
constexpr int kFirstCredit = 3;
constexpr int kMostCredit = 16;
constexpr int kLongestStreak = 5;

}  // namespace

int Backoff::pause() const {
  const int streak = failures_ - free_;
  return streak <= 0 ? 0 : std::min(longest_, 4 << (3 * (streak - 1)));
}

bool Backoff::is_due() {
  if (wait_ == 0) return true;
  --wait_;
  return false;
}

void Backoff::fail() {
  failures_ = std::min(failures_ + 1, free_ + kLongestStreak);
  wait_ = pause();
}

void Backoff::repay() {
  failures_ = std::max(failures_ - 1, 0);
  wait_ = std::min(wait_, pause());
}

std::pair<std::shared_ptr<Habit>, bool> PlanCache::habit(uint64_t key) {
  if (const auto entry = habits_.find(key); entry != habits_.end()) return {entry->second, false};
  if (habits_.size() >= kMostHabits) {
    std::erase_if(habits_, [](const auto& entry) { return entry.second.use_count() == 1; });
  }
  return {habits_[key] = std::make_shared<Habit>(), true};
}

PlanCache::Entries PlanCache::plans_of(const Habit& habit) const {
  Entries plans;
  std::ranges::copy_if(entries_, std::back_inserter(plans),
                       [&](const auto& entry) { return entry->habit.get() == &habit; });
  return plans;
}

bool PlanCache::is_due(Habit& habit) {
  wait_after_eviction_ = std::max(wait_after_eviction_ - 1, 0);
  return habit.backoff.is_due() && backoff_.is_due() && wait_after_eviction_ == 0;
}

void PlanCache::count_attempt(Habit& habit) {
  habit.backoff.fail();
  backoff_.fail();
}

void PlanCache::forgive_attempt(Habit& habit) {
  habit.backoff.repay();
  backoff_.repay();
}

void PlanCache::add(const std::shared_ptr<Habit>& habit, std::shared_ptr<const GuardedPlan> plan) {
  // Freeing a plan may run Python, so it outlives the change to the list.
  std::shared_ptr<Entry> evicted;
  if (const Entries siblings = plans_of(*habit); siblings.size() >= kMostPlansOfHabit) {
    evicted = siblings.back();
  } else if (entries_.size() >= kCapacity) {
    evicted = entries_.back();
    wait_after_eviction_ = kLongestWait;
  }
  std::erase(entries_, evicted);
  const int unpaid_hits = ++habit->recordings <= kCheapRecordings ? 1 : kHitsPerRecording;
  entries_.insert(entries_.begin(), std::make_shared<Entry>(
                                        Entry{std::move(plan), habit, unpaid_hits, kFirstCredit}));
}

void PlanCache::count_hit(const std::shared_ptr<Entry>& entry) {
  entry->credit = std::min(entry->credit + 2, kMostCredit);
  if (entry->unpaid_hits > 0 && --entry->unpaid_hits == 0) forgive_attempt(*entry->habit);
  const auto at = std::ranges::find(entries_, entry);
  if (at != entries_.end()) std::rotate(entries_.begin(), at, at + 1);
}

void PlanCache::supersede(const Entries& outdated) {
  for (const std::shared_ptr<Entry>& entry : outdated) {
    std::erase(entries_, entry);
    if (std::exchange(entry->unpaid_hits, 0) > 0) forgive_attempt(*entry->habit);
  }
}

void PlanCache::count_failed_check(const std::shared_ptr<Entry>& entry) {
  if (--entry->credit != 0) return;
  std::erase(entries_, entry);
  // Values that never came out the same are unlikely to do so after the next recording.
  if (entry->unpaid_hits > 0) entry->habit->backoff.fail();
}

}  // namespace finegrad::python
