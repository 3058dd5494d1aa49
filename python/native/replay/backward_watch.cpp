// Takes the census of a reverse sweep, and guards the state behind its custom functions.
#include "native/replay/backward_watch.h"

#include <array>
#include <optional>

#include "native/replay/ambient.h"
#include "native/replay/walk.h"

namespace finegrad::python {
namespace {

constexpr const char* kKeepPure =
    "Let `backward` depend only on its gradients, on `ctx` and on plain settings.";

Reason find_impurity(const Survey& before, const Census& census) {
  if (before.refusal) return before.refusal;
  if (!before.tensors.empty()) {
    const Position tensor = before.guard.origin(before.tensors.front());
    return because("a custom backward can read the tensor " + before.guard.describe(tensor),
                   "Pass it to `apply`, and save it with `ctx.save_for_backward`.");
  }
  const std::vector<Change> changes = before.guard.changes(before.bindings);
  if (changes.empty()) return before.find_unreached(census);
  return because("a custom backward changes " + before.guard.describe(changes.front().position),
                 kKeepPure);
}

}  // namespace

BackwardWatch::BackwardWatch(const std::vector<nb::object>& functions) {
  nb::list classes;
  for (const nb::object& function : functions) classes.append(function);
  functions_ = nb::tuple(classes);
}

Guard BackwardWatch::watch(const std::function<void()>& sweep) {
  if (!CensusTaker::is_possible()) {
    sweep();
    return refuse(watched_by_another());
  }
  const std::shared_ptr<const Census> expected = census_;
  std::optional<Survey> before;
  if (expected) before = walk(*expected, std::array{WalkRoot{functions_, "custom functions"}});
  const Ambient ambient = Ambient::now();

  CensusTaker taker;
  sweep();
  const std::shared_ptr<Census> census = taker.finish();

  if (!census) return refuse(census_cut_short());
  if (!census->ran_user_code()) {
    refusal_ = nullptr;
    return [] { return true; };
  }
  if (!expected || !expected->covers(*census)) {
    if (expected) census->add(*expected);
    census_ = census;
    return refuse(because("a custom backward ran lines that had not been seen before"));
  }
  if (Reason impurity = find_impurity(*before, *census)) return refuse(std::move(impurity));
  refusal_ = nullptr;
  return [guard = std::make_shared<StateGuard>(std::move(before->guard)), functions = functions_,
          ambient] {
    Bindings bindings = {functions};
    return CensusTaker::is_possible() && Ambient::now() == ambient && !guard->match(bindings);
  };
}

Guard BackwardWatch::refuse(Reason reason) {
  refusal_ = std::move(reason);
  return {};
}

}  // namespace finegrad::python
