// The backward of a region's calls.
//
// A call saves only its inputs and the number of its path. Its backward computes that path's values
// again, rebuilds its tape and sweeps it. That is code which branches on a number, so it is
// recorded as paths in its turn, and the calls that took one path are batched going back too.
#pragma once

#include <map>

#include "finegrad/ops/function.h"
#include "finegrad/region/path_set.h"

namespace finegrad::region {

class Derivative final : public Function {
 public:
  explicit Derivative(const Passes& passes) : passes_(passes) {}

  // All of its paths have one outcome.
  void add(int64_t number, std::shared_ptr<const Path> path, PathTape tape);

  // Which inputs a call on that path is computed from. In a trace, it may be on any path.
  std::vector<bool> inputs_used(const Tensor& path) const;

  std::string_view name() const override { return "a region"; }
  Tensors backward(const FunctionContext& context) override;

 private:
  struct Way {
    std::shared_ptr<const Path> path;
    PathTape tape;
    std::shared_ptr<const Routine> recompute;  // from the inputs, what the tape saved
  };
  // For one choice of seeds and gradients. Each path gives a gradient or zeros for every input that
  // is not left out and that some path can reach, and then its position in `reached`.
  struct Sweeps {
    PathSet paths;
    std::vector<bool> gives;                 // for each input
    std::vector<std::vector<bool>> reached;  // which inputs really get one
    int restarts = 0;
  };

  // The operands are the saved tensors, then the seeds that are defined.
  Tensors sweep(const FunctionContext& context, std::span<const Tensor> operands);
  Tensors record(Sweeps& sweeps, const FunctionContext& context, std::span<const Tensor> operands);
  static Tensors replayed(const Sweeps& sweeps, Tensors outputs);
  std::vector<Ref<Storage>> saved_values(Way& way, std::span<const Tensor> inputs) const;

  Passes passes_;
  std::map<int64_t, Way> ways_;
  std::vector<bool> reachable_;  // for each input
  std::map<std::vector<bool>, std::shared_ptr<Sweeps>> sweeps_;
};

}  // namespace finegrad::region
