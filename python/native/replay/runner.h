// Runs each call of a decorated function in the fastest way that is known to be right.
#pragma once

#include <memory>
#include <string>

#include "native/replay/bypass.h"
#include "native/replay/plan_cache.h"
#include "native/replay/region_cache.h"
#include "native/replay/signature.h"

namespace finegrad::python {

struct Capture;

// Threads share a runner under the GIL. Any step that runs Python may let another call in, so a
// call holds what it uses by `shared_ptr`.
class Runner {
 public:
  enum class Replay : uint8_t { Never, IfSafe, Always };
  explicit Runner(Replay replay) : replay_(replay) {}

  // `capture` is offered the history of the result.
  nb::object call(const Invocation& invocation, Capture* capture = nullptr);
  // For the same method on another instance. It starts from this one's census, and shares no plans.
  Runner sibling() const;

  // The fields of an `Explanation`, for the last call.
  nb::dict report() const;
  // The steps of the plan that was replayed last.
  std::string describe() const;
  // Drops the plans.
  void set_passes(const Passes& passes);

  // For the cycle collector.
  int traverse(visitproc visit, void* argument) const;
  void clear();

 private:
  struct Report {
    Reason reason;
    bool native = false;
    nb::object fallbacks = {};
    std::weak_ptr<const GuardedPlan> plan = {};  // if it was replayed
    nb::object device = {};
  };

  // Among siblings.
  struct Shared {
    std::shared_ptr<const Census> census;  // the latest; a habit's first recording starts from it
    bool has_warned = false;
  };

  Reason reason_to_stay_eager() const;
  nb::object run_plain(const Invocation& invocation, const Reason& obstacle);
  nb::object run_or_replay(Call& call, const Invocation& invocation);
  nb::object run_nested(const Invocation& invocation);
  nb::object look_for_paths(Call& call, const Invocation& invocation, Habit& habit,
                            const PlanCache::Entries& missed);
  nb::object run_eagerly(Call& call, const Invocation& invocation, Reason reason);
  nb::object take_census(Call& call, const Invocation& invocation);
  nb::object record(Call& call, const Invocation& invocation, const std::shared_ptr<Habit>& habit);
  nb::object finish_eager(Call& call, nb::object result, Reason reason);
  void note(Report report);
  void insist(const Reason& reason) const;

  Replay replay_;
  Passes passes_;
  PlanCache cache_;
  Bypass bypass_;
  nb::list fetched_late_;  // see `finegrad._call.transfers.HostCopies`
  std::shared_ptr<RegionCache> regions_ = std::make_shared<RegionCache>(passes_);
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  Signature last_signature_;
  int64_t calls_ = 0;
  int64_t replays_ = 0;
  Report report_ = {because("it has not been called")};
};

}  // namespace finegrad::python
