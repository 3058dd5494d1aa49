// The backward of a replayed call, for one set of outputs that hang together.
//
// The first sweep that asks for some gradients rebuilds the eager tape and runs on that while being
// traced; later ones replay the trace. The rebuilt tape also serves whatever a plan cannot: a sweep
// that creates a graph, and one whose guard or checks fail.
#pragma once

#include <map>

#include "finegrad/autograd/components.h"
#include "finegrad/jit/program_run.h"
#include "finegrad/jit/tape_image.h"
#include "finegrad/ops/function.h"

namespace finegrad {

class ReplayedBackward final : public Function {
 public:
  // Where a replay has one of the image's buffers: in one of the function's saved tensors, whose
  // position is the location's base, or else in `constant`.
  struct SavedBuffer {
    DType dtype;
    int64_t size;
    plan::Location location;
    bool in_arena = false;
    std::optional<std::vector<std::byte>> constant = {};
  };

  ReplayedBackward(TapeImage image, std::vector<SavedBuffer> buffers,
                   std::vector<Layout> input_layouts, ReplayOptions options);

  std::string_view name() const override { return "a replayed call"; }
  Tensors backward(const FunctionContext& context) override;

  // As `Folded::unfold`, for a node that has this function.
  std::vector<Ref<Node>> unfold(Node& hub) const;

  // The plan used last, if any.
  const plan::Program* program() const { return last_.get(); }

 private:
  // For one choice of seeds and gradients.
  struct Plan {
    std::shared_ptr<const plan::Program> program;
    Guard guard;
    std::vector<bool> reached;  // which inputs get a gradient
    int64_t failures = 0;       // in a row
    int64_t rest = 0;           // sweeps before the next attempt
  };

  std::optional<Tensors> replay(const Plan& plan, const FunctionContext& context);
  Tensors trace(Plan& plan, const FunctionContext& context);
  std::vector<Ref<Storage>> restore(std::span<const Tensor> saved) const;
  Tensors sweep(const FunctionContext& context, std::span<const Tensor> seeds,
                std::span<const Ref<Storage>> values) const;

  TapeImage image_;
  std::vector<SavedBuffer> buffers_;
  std::vector<Layout> input_layouts_;
  ReplayOptions options_;
  std::map<std::vector<bool>, Plan> plans_;
  std::shared_ptr<const plan::Program> last_;
};

struct FoldedReplay final : Folded {
  std::shared_ptr<const ReplayedBackward> backward;

  std::vector<Ref<Node>> unfold(Node& hub) const override { return backward->unfold(hub); }
};

}  // namespace finegrad
