// The first call takes a census, the second is recorded, and later ones replay.
#include "native/replay/runner.h"

#include <stdexcept>

#include "native/call/capture.h"
#include "native/call/state.h"
#include "native/cuda/device_plan.h"
#include "native/replay/lazy_recording.h"

namespace finegrad::python {
namespace {

constexpr int kFreeUnsettledAttempts = 3;
// With `replay=True`, this many recordings in a row that are never replayed raise.
constexpr int kMostFailures = 4;
// A line that takes fewer is not worth reporting.
constexpr int64_t kManySteps = 8;

Reason with_note(const Reason& reason, const char* note) {
  return because(reason->cause + note, reason->remedy);
}

}  // namespace

nb::object Runner::call(const Invocation& invocation, Capture* capture) {
  if (Call::current() != nullptr) return run_nested(invocation);
  ++calls_;
  if (const Reason reason = obstacle(invocation.args, invocation.kwargs)) {
    return run_plain(invocation, reason);
  }
  if (replay_ != Replay::Always && bypass_.takes_call()) {
    return run_plain(invocation, bypass_.reason());
  }
  const Bypass::Trial trial(bypass_);
  Call call;
  if (capture != nullptr) capture->begin(*own_call());
  own_call()->imports.defers_fetching = true;
  own_call()->imports.expected = fetched_late_;
  const Reason reason = reason_to_stay_eager();
  const Regions::Scope regions(reason ? nullptr : regions_);
  if (!reason) return run_or_replay(call, invocation);
  insist(reason);
  return finish_eager(call, invocation.run_in(call), reason);
}

nb::object Runner::run_nested(const Invocation& invocation) {
  static const Reason nested =
      because("it ran as part of another decorated function's call", "Explain the outer function.");
  if (report_.reason != nested) report_ = {nested, true};
  const std::shared_ptr<RegionRunner> region =
      replay_ == Replay::Never ? nullptr : find_region(invocation.function, Regions::Kind::Nested);
  if (!region) return invocation.run_plain();
  return region->run(nb::make_tuple(invocation.function, invocation.args, invocation.kwargs),
                     [&] { return invocation.run_plain(); });
}

Reason Runner::reason_to_stay_eager() const {
  static const Reason declined = because("replay=False was given");
  static const Reason passive =
      because("the default dtype is one that finegrad lacks", "Use float32 or float64.");
  if (replay_ == Replay::Never) return declined;
  if (replay_ == Replay::IfSafe && bypass_.is_on()) return bypass_.reason();
  if (Call::current() == nullptr) return passive;
  return CensusTaker::is_possible() ? nullptr : watched_by_another();
}

nb::object Runner::run_plain(const Invocation& invocation, const Reason& obstacle) {
  report_ = {obstacle};
  insist(obstacle);
  if (is_surprising(obstacle) && !std::exchange(shared_->has_warned, true)) {
    const std::string message = "finegrad.jit: " + obstacle->cause + ". " + obstacle->remedy;
    if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 2) != 0) throw nb::python_error();
  }
  return invocation.run_plain();
}

nb::object Runner::run_or_replay(Call& call, const Invocation& invocation) {
  Signature signature(call, invocation);
  const auto [habit, is_new] = cache_.habit(signature.key());
  Reason miss = is_new ? signature.difference(last_signature_, invocation) : nullptr;
  last_signature_ = std::move(signature);
  regions_->expect_a_plan(true);
  if (is_new && shared_->census) return run_eagerly(call, invocation, miss);
  if (is_new) return take_census(call, invocation);

  PlanCache::Entries failed_checks;
  for (const auto& entry : cache_.plans_of(*habit)) {
    GuardedPlan::Outcome outcome = entry->plan->replay(call, invocation);
    if (!outcome.miss) {
      cache_.count_hit(entry);
      ++replays_;
      note({nullptr, true, entry->plan->fallbacks(), entry->plan});
      return std::move(outcome.result);
    }
    if (!miss) miss = outcome.miss;
    if (outcome.missed_on_values) failed_checks.push_back(entry);
  }
  if (miss && !habit->reason_is_refusal) habit->reason = miss;
  if (!failed_checks.empty() && regions_->may_grow() && !std::exchange(habit->has_looked, false)) {
    return look_for_paths(call, invocation, *habit, failed_checks);
  }
  if (!failed_checks.empty() && !habit->is_lazy && LazyRecording::could_help(*habit->census)) {
    habit->is_lazy = true;
    cache_.supersede(std::exchange(failed_checks, {}));
  }
  for (const auto& entry : failed_checks) cache_.count_failed_check(entry);

  if (miss && habit->backoff.failures() >= kMostFailures) insist(miss);
  if (cache_.is_due(*habit) || replay_ == Replay::Always) return record(call, invocation, habit);
  static const Reason crowded =
      because("more shapes recur than there is room for plans", "Pad to fewer shapes.");
  return run_eagerly(call, invocation, habit->reason ? habit->reason : crowded);
}

// A plan keeps the paths that its regions had. If this call adds one, the next is recorded.
nb::object Runner::look_for_paths(Call& call, const Invocation& invocation, Habit& habit,
                                  const PlanCache::Entries& missed) {
  const region::PathWatch paths;
  const Reason reason = habit.reason;
  nb::object result = invocation.run_in(call);
  habit.has_looked = !paths.saw_an_attempt();
  if (habit.has_looked) {
    for (const auto& entry : missed) cache_.count_failed_check(entry);
  } else {
    cache_.supersede(missed);
  }
  return finish_eager(call, std::move(result), reason);
}

nb::object Runner::run_eagerly(Call& call, const Invocation& invocation, Reason reason) {
  regions_->expect_a_plan(false);
  return finish_eager(call, invocation.run_in(call), std::move(reason));
}

nb::object Runner::take_census(Call& call, const Invocation& invocation) {
  CensusTaker taker;
  nb::object result = invocation.run_in(call);
  shared_->census = taker.finish();
  static const Reason first = because("this is the first call", "Replay starts at the third.");
  return finish_eager(call, std::move(result), first);
}

nb::object Runner::record(Call& call, const Invocation& invocation,
                          const std::shared_ptr<Habit>& habit) {
  const std::shared_ptr<const Census>& seen = habit->census ? habit->census : shared_->census;
  Census expected = seen ? *seen : Census();
  regions_->add_lines_to(expected);
  cache_.count_attempt(*habit);
  const region::PathWatch paths;
  GuardedPlan::Recorded recorded = GuardedPlan::record(call, invocation, expected, habit->is_lazy,
                                                       passes_, regions_->may_grow());
  if (recorded.census) shared_->census = habit->census = recorded.census;
  if (!recorded.plan && paths.saw_an_attempt()) {
    static const Reason grown = because("a region took a new path, so the next call is recorded");
    cache_.forgive_attempt(*habit);
    return finish_eager(call, std::move(recorded.result), grown);
  }

  habit->unsettled = recorded.settled ? 0 : habit->unsettled + 1;
  const bool is_final = recorded.settled || habit->unsettled > kFreeUnsettledAttempts;
  if (!is_final) cache_.forgive_attempt(*habit);

  Reason reason = recorded.refusal;
  if (recorded.plan) {
    cache_.add(habit, std::move(recorded.plan));
    static const Reason ready = because("this call was recorded, for the next one to replay");
    reason = habit->reason && !habit->reason_is_refusal
                 ? with_note(habit->reason, ", so this call was recorded anew")
                 : ready;
  }
  habit->reason = recorded.refusal;
  habit->reason_is_refusal = recorded.refusal != nullptr;
  nb::object result = finish_eager(call, std::move(recorded.result), reason);
  if (recorded.refusal && is_final) insist(reason);
  return result;
}

nb::object Runner::finish_eager(Call& call, nb::object result, Reason reason) {
  result = call.finish(std::move(result));
  note({std::move(reason), true, call.fallbacks()});
  return result;
}

void Runner::note(Report report) {
  if (const Placement* placement = current_placement())
    report.device = nb::borrow(placement->device());
  report_ = std::move(report);
}

void Runner::insist(const Reason& reason) const {
  if (replay_ != Replay::Always) return;
  throw std::runtime_error("jit(replay=True): cannot replay, because " + reason->cause + ". " +
                           reason->remedy);
}

Runner Runner::sibling() const {
  Runner sibling(replay_);
  sibling.set_passes(passes_);
  sibling.shared_ = shared_;
  return sibling;
}

nb::dict Runner::report() const {
  const Report report = report_;
  nb::dict fields;
  fields["mode"] = report.reason ? "eager" : "replay";
  fields["native"] = report.native;
  fields["calls"] = calls_;
  fields["replays"] = replays_;
  fields["regions"] = regions_->report();
  if (report.fallbacks.is_valid()) fields["fallbacks"] = report.fallbacks.attr("copy")();
  if (report.reason) {
    fields["reason"] = report.reason->cause.c_str();
    if (!report.reason->remedy.empty()) fields["remedy"] = report.reason->remedy.c_str();
  }
  if (report.device) {
    fields["device"] = nb::str(report.device);
    fields["executor"] = "host";
  }
  const std::shared_ptr<const GuardedPlan> plan = report.plan.lock();
  if (!plan) return fields;
  if (plan->device_plan() != nullptr) plan->device_plan()->report(fields);
  const PlanSummary forward = plan->replayer().forward_summary();
  const PlanSummary backward = plan->replayer().backward_summary();
  fields["ops"] = forward.ops;
  fields["steps"] = forward.steps;
  fields["backward_ops"] = backward.ops;
  fields["backward_steps"] = backward.steps;
  if (const Reason& refusal = plan->backward_watch().refusal()) {
    fields["backward_reason"] = (refusal->cause + ". " + refusal->remedy).c_str();
  }
  nb::list unbatched;
  for (const PlanSummary::Site& site : forward.unbatched) {
    if (site.steps < kManySteps) continue;
    unbatched.append(nb::make_tuple(describe_site(site.site).c_str(), site.ops, site.steps));
  }
  fields["unbatched"] = unbatched;
  return fields;
}

std::string Runner::describe() const {
  const std::shared_ptr<const GuardedPlan> plan = report_.plan.lock();
  return plan ? plan->replayer().describe() : std::string();
}

void Runner::set_passes(const Passes& passes) {
  passes_ = passes;
  clear();
}

int Runner::traverse(visitproc visit, void* argument) const {
  for (const auto& entry : cache_.entries()) {
    if (const int status = entry->plan->traverse(visit, argument)) return status;
  }
  return regions_->traverse(visit, argument);
}

void Runner::clear() {
  const PlanCache plans = std::exchange(cache_, {});
  const std::shared_ptr<RegionCache> regions =
      std::exchange(regions_, std::make_shared<RegionCache>(passes_));
}

}  // namespace finegrad::python
