// The recorded paths of some code, run on tensors. It knows nothing of gradients.
#pragma once

#include "finegrad/region/path_recorder.h"
#include "finegrad/region/path_tree.h"

namespace finegrad::region {

class PathSet {
 public:
  // An output lies in a storage of its own.
  struct Output {
    DType dtype;
    int64_t size;  // of that storage
    Layout layout;
    int64_t offset;
    bool requires_grad;

    bool operator==(const Output& other) const = default;
  };
  // What the paths that may share a step of a plan have in common.
  struct Outcome {
    size_t label;  // stands for whatever else their user requires to be equal
    std::vector<Output> outputs;

    bool operator==(const Outcome& other) const = default;
  };
  struct Result {
    size_t outcome;
    std::vector<Tensor> outputs;  // without history
    Tensor path;                  // its number, as an int64
  };

  explicit PathSet(const Passes& passes) : passes_(passes) {}

  // A new path is the last of the tree's, and its position there is its number.
  //
  // False if it does not part from the others at a check. They are then out of date, as when they
  // hold the earlier paths of a region inside this one.
  bool add(RecordedPath recorded, size_t label);

  // For inputs of the recorded shapes and dtypes. Nothing, and nothing done, if they lead off the
  // paths. A trace gets one instruction, which keeps the paths known now.
  std::optional<Result> run(std::span<const Tensor> inputs) const;

  // Null before the first path.
  const PathTree* tree() const { return tree_.get(); }
  const Outcome& outcome(size_t number) const { return outcomes_[number]; }
  bool is_full() const;

 private:
  Passes passes_;
  std::shared_ptr<const PathTree> tree_;
  std::vector<Outcome> outcomes_;
  std::vector<std::shared_ptr<const Routine>> routines_;  // the tree, for each outcome
  size_t instructions_ = 0;
};

}  // namespace finegrad::region
