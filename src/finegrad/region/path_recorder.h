// Records one call of a region while it runs on its real tensors, so that recording changes none of
// its effects. Afterwards the trace and the tape are restated on dense stand-ins for the inputs.
#pragma once

#include <optional>

#include "finegrad/jit/tape_image.h"
#include "finegrad/region/window.h"

namespace finegrad::region {

// The tape that a path left, cut at its inputs.
struct PathTape {
  TapeImage image;
  std::vector<size_t> sources;     // the input behind each of the image's sources
  std::vector<size_t> outputs;     // the output behind each of its outputs
  std::vector<Placement> results;  // where each of those lies in its node's gradient
};

// A result that is a view of an input. It is made again from that input, and is no output of the
// path.
struct InputView {
  size_t position;  // among the results
  size_t input;
  Layout layout;
  int64_t delta;
  std::optional<Root::Kind> detached;  // unless it shares the input's history

  bool operator==(const InputView& other) const = default;
};

struct RecordedPath {
  Trace trace;
  std::vector<Layout> inputs;
  std::vector<InputView> views;
  std::vector<Tensor> outputs;  // the other results
  std::vector<Id> buffers;      // that those lie in
  std::optional<PathTape> tape;
};

// Whether a path can be recorded on these: no element is there twice, and no run-time index of
// another trace has chosen one.
bool are_apart(std::span<const Tensor> inputs);

class PathRecorder {
 public:
  // The inputs are apart. A trace that this thread is making already is given up.
  explicit PathRecorder(std::span<const Tensor> inputs);

  // Nothing if the call cannot be a path, and `refusal` then says why.
  std::optional<RecordedPath> finish(std::span<const Tensor> results);
  const std::string& refusal() const { return traced_.refusal(); }

 private:
  // Gives up the outer trace, while that is still this thread's.
  struct Attempt {
    Attempt();
  };

  bool is_real(Id buffer) const { return buffer < 2 * inputs_.size(); }
  InputView as_view(const Tensor& result, size_t position);
  void check_outputs(std::span<const Tensor> outputs);
  void restate_accesses();
  std::optional<PathTape> cut_tape(std::span<const Tensor> outputs);

  std::vector<Tensor> inputs_;
  std::vector<Window> windows_;  // of the inputs in their storages
  std::vector<Tensor> stand_ins_;
  bool grad_enabled_ = modes.grad_enabled;
  uint64_t horizon_ = 0;
  Attempt attempt_;
  Recorder traced_;
};

// Tells whether this thread has set out to record a path since its construction. A trace that was
// given up meanwhile is worth making again.
class PathWatch {
 public:
  PathWatch();
  bool saw_an_attempt() const;

 private:
  int64_t attempts_before_;
};

}  // namespace finegrad::region
