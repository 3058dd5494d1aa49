// Recording one call, and replaying it on other inputs. Whether a replay is safe, as far as
// anything but tensors is concerned, is for the caller to know.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "finegrad/plan/passes.h"
#include "finegrad/tape/tensor.h"

namespace finegrad {

// Says whether the state that some code read is still the same.
using Guard = std::function<bool()>;

struct ReplayOptions {
  Passes passes;
  // A backward plan is traced from the first reverse sweep that needs it. If that sweep runs the
  // host's code, as a custom backward in Python does, the host runs it through this. An empty guard
  // means that the trace must not be reused.
  std::function<Guard(const std::function<void()>& sweep)> watch_backward;
  // Is told before and after each run of a plan, so that a host can release a lock around a large
  // one, and restore the state of effectful routines if one is abandoned.
  std::function<bool(const std::function<bool()>& run, bool large, bool has_effects)> around_run;
  // Whether every backward on the call's tape is finegrad's own, which allows `Padding`.
  bool has_only_own_derivatives = false;
};

struct PlanSummary {
  int64_t ops = 0;    // instructions recorded
  int64_t steps = 0;  // batched and fused steps that replace them
  // The sites whose ops took the most steps, most first: the low 32 bits of what `set_site` was
  // given, the ops recorded there, and their steps.
  struct Site {
    uint32_t site;
    int64_t ops;
    int64_t steps;
  };
  std::vector<Site> unbatched;
};

class Replayer {
 public:
  virtual ~Replayer() = default;

  // The outputs that the recorded call would give for `inputs`, with their history, after making
  // its writes to them. Outputs share roots and storages with each other and with inputs as the
  // recorded ones did. Nothing, and nothing changed, if the inputs differ from those recorded in
  // dtype, layout or need of a gradient, if a written one overlaps another, if a value that the
  // call read differs, or if an index is out of range.
  virtual std::optional<std::vector<Tensor>> run(std::span<const Tensor> inputs) = 0;

  // Why `run` last gave nothing.
  virtual std::string miss() const = 0;
  // The site of the check or index that failed, as in `PlanSummary`; 0 if it was none.
  virtual uint32_t miss_site() const = 0;
  virtual PlanSummary forward_summary() const = 0;
  // Of the backward plan used last; zeros if there is none.
  virtual PlanSummary backward_summary() const = 0;
  // The steps, as text.
  virtual std::string describe() const = 0;
};

// Traces what this thread does to tensors, from construction until `finish` or destruction.
class Recording {
 public:
  // Each input starts its own storage and spans it, has no overlapping elements if it requires a
  // gradient, and is the whole of its root. Any other tensor that the call uses without having
  // made it prevents replay.
  explicit Recording(std::span<const Tensor> inputs);
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording();

  // Null if the call cannot be replayed, and `refusal` then says why.
  std::shared_ptr<Replayer> finish(std::span<const Tensor> outputs, ReplayOptions options = {});
  const std::string& refusal() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace finegrad
