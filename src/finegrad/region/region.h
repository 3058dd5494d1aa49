// A piece of code as the paths that its calls have taken, with their derivatives. Whether anything
// but tensors could change what the code does is for the host to know.
#pragma once

#include "finegrad/region/derivative.h"

namespace finegrad::region {

class Region {
 public:
  struct Result {
    size_t label;  // of the path taken
    std::vector<Tensor> outputs;
  };

  // For calls whose inputs look like these, in the present gradient mode.
  Region(std::span<const Tensor> inputs, const Passes& passes);
  bool accepts(std::span<const Tensor> inputs) const;

  // Calls that a plan runs as one step all have the same `label`. False as for `PathSet::add`.
  bool add(RecordedPath recorded, size_t label);

  // The outputs, with their history, for inputs that it accepts. Nothing, and nothing done, if they
  // lead off its paths.
  std::optional<Result> run(std::span<const Tensor> inputs) const;

  size_t path_count() const { return paths_.tree() == nullptr ? 0 : paths_.tree()->paths().size(); }
  bool is_full() const { return paths_.is_full(); }
  bool has_checks() const { return has_checks_; }
  // Whether a plan is better off with its calls as one step than with their ops written out.
  bool suits_a_plan() const;
  // Whether running one call is faster than running its code.
  bool pays_alone() const { return pays_alone_; }
  // Whether a call's copy of its inputs, and its dense gradient for each, outweigh its ops.
  bool is_too_wide() const { return is_too_wide_; }

 private:
  struct Input {
    DType dtype;
    Dims sizes, strides;
    bool requires_grad;
    Root::Kind kind;
  };

  // What a label of `paths_` stands for.
  struct Ending {
    size_t label;
    std::vector<InputView> views;

    bool operator==(const Ending& other) const = default;
  };

  // The copy of an input that the latest call saved, and what that input was in a trace.
  struct Snapshot {
    Tensor copy;
    std::tuple<uint64_t, uint32_t, uint32_t, int64_t> source;
  };

  Tensor snapshot_of(size_t position, const Tensor& input) const;
  Tensors with_histories(PathSet::Result run, std::span<const Tensor> inputs) const;
  void weigh(const Path& path, bool has_tape);

  std::vector<Input> inputs_;
  Modes modes_ = modes;
  Passes passes_;
  PathSet paths_;
  std::vector<Ending> endings_;
  std::map<size_t, std::shared_ptr<Derivative>> derivatives_;  // by outcome
  mutable std::vector<Snapshot> snapshots_;
  int64_t longest_ = 0;  // in instructions
  bool is_too_wide_ = false;
  bool has_checks_ = false;

  bool pays_alone_ = false;
};

}  // namespace finegrad::region
