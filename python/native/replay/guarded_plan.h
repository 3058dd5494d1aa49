// One recorded call: its guard, its plan, and the template of its result.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "finegrad/jit/replay.h"
#include "native/call/call.h"
#include "native/replay/ambient.h"
#include "native/replay/backward_watch.h"
#include "native/replay/result_template.h"
#include "native/replay/walk.h"

namespace finegrad::python {

class DevicePlan;

// A function and the arguments of one call of it.
struct Invocation {
  nb::handle function;
  nb::handle args;    // a tuple
  nb::handle kwargs;  // a dict

  nb::object run_plain() const;
  // The result may hold native tensors until `call` finishes.
  nb::object run_in(Call& call) const;
  // The names of the positional parameters, as far as they are known.
  nb::tuple parameters() const;
  Survey survey(const Census& census) const;
  // Where a guard starts.
  Bindings roots() const;
};

class GuardedPlan {
 public:
  struct Recorded;
  // Runs the body, and records it if the state before it allows. `expected` is a census of earlier
  // calls, and nothing comes of the recording if lines run that it lacks. With `is_lazy`, numbers
  // that leave tensors stay in the plan where they can. A call that has a device is
  // recorded in portable form, unless it `has_branches` that only regions can follow.
  static Recorded record(Call& call, const Invocation& invocation, const Census& expected,
                         bool is_lazy, Passes passes, bool has_branches = false);

  struct Outcome {
    nb::object result;  // null after a miss, which changes nothing
    Reason miss;
    bool missed_on_values = false;  // the plan started, and one of its checks failed
  };
  // Finishes `call` unless it misses.
  Outcome replay(Call& call, const Invocation& invocation) const;

  const Replayer& replayer() const { return *replayer_; }
  const BackwardWatch& backward_watch() const { return *backward_watch_; }
  // Null if its call had no device.
  const DevicePlan* device_plan() const { return device_plan_.get(); }
  const nb::dict& fallbacks() const { return fallbacks_; }
  // For the cycle collector.
  int traverse(visitproc visit, void* argument) const;

 private:
  friend class ExportedCall;

  struct Input {
    int32_t binding;
    DType dtype;
    Layout layout;
    bool requires_grad;

    bool describes(const Tensor& tensor) const;
  };
  struct Store {
    Destination destination;
    size_t part;
  };

  Reason take_inputs(Call& call, const Survey& survey, std::vector<Tensor>& tensors);
  Reason find_changed_input(Call& call, const Survey& survey) const;
  Reason take_results(const Survey& survey, nb::handle result, TemplateMaker& maker);
  Reason make_replayer(Recording& recording, const Survey& survey, std::span<const Tensor> outputs,
                       ReplayOptions options);

  StateGuard guard_;
  Ambient ambient_ = Ambient::now();
  std::vector<Input> inputs_;
  std::shared_ptr<Replayer> replayer_;
  std::shared_ptr<DevicePlan> device_plan_;
  std::shared_ptr<BackwardWatch> backward_watch_;
  ResultTemplate template_;
  size_t result_part_ = 0;
  std::vector<Store> stores_;
  nb::dict fallbacks_;
};

struct GuardedPlan::Recorded {
  nb::object result;               // `call` has yet to finish
  std::shared_ptr<Census> census;  // null if it was cut short
  std::shared_ptr<GuardedPlan> plan;
  Reason refusal;        // if there is no plan
  bool settled = false;  // the refusal rests on exactly the lines that ran
};

}  // namespace finegrad::python
