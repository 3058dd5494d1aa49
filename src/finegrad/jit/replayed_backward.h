// The backward of a replayed call, for one set of outputs that hang together.
//
// The first sweep that asks for some gradients rebuilds the eager tape and runs on that while being
// traced; later ones replay the trace. The rebuilt tape also serves whatever a plan cannot: a sweep
// that creates a graph, and one whose guard or checks fail.
#pragma once

#include <map>

#include "finegrad/autograd/components.h"
#include "finegrad/jit/program_run.h"
#include "finegrad/jit/rebuilt_tape.h"
#include "finegrad/jit/tape_image.h"
#include "finegrad/ops/function.h"
#include "finegrad/plan/compile.h"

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
  Tensors first_half(const FunctionContext& context, const std::vector<bool>& later,
                     Postponed& rest) override;

  // As `Folded::unfold`, for a node that has this function.
  std::vector<Ref<Node>> unfold(Node& hub) const;

  // What `backward` would run, for a host that runs programs elsewhere. `choice` says which inputs
  // need a gradient, then which outputs have one. Nothing until a sweep has made that plan.
  struct Planned {
    std::shared_ptr<const plan::Program> program;
    std::vector<bool> reached;
  };
  std::optional<Planned> planned(const std::vector<bool>& choice) const;

  // The plan used last, if any.
  const plan::Program* program() const { return last_.get(); }

 private:
  // A Jacobian asks for one output at a time, and each choice would have a plan.
  static constexpr size_t kMostPlans = 16;

  // For one choice of seeds and gradients.
  struct Plan {
    std::shared_ptr<const plan::Program> program;
    Guard guard;
    std::vector<bool> reached;  // which inputs get a gradient
    int64_t failures = 0;       // in a row
    int64_t rest = 0;           // sweeps before the next attempt
  };

  // The same in two halves. The second's inputs are the saved tensors, then the first's arena.
  struct Halves : Plan {
    std::shared_ptr<const plan::Program> second;
    std::vector<bool> second_reached;
    std::vector<size_t> unread;  // saved tensors
    bool may_miss = false;       // the second half then sweeps, for which it needs everything
  };
  // Null if there are too many choices.
  template <class P>
  static P* plan_for(std::map<std::vector<bool>, P>& plans, const FunctionContext& context,
                     std::vector<bool> choice) {
    for (const Tensor& seed : context.grads) choice.push_back(seed.defined());
    return plans.size() == kMostPlans && !plans.contains(choice) ? nullptr : &plans[choice];
  }
  // After a failed replay: whether to trace this sweep.
  static bool is_due(Plan& plan);
  static Tensors copies_of(std::span<const Tensor> seeds);
  // Of the saved tensors, then of the defined ones among `grads`.
  static std::vector<std::byte*> bases_of(const FunctionContext& context);
  // Declares the inputs of a program: the function's saved tensors, then the seeds.
  plan::Request declare(Recorder& traced, size_t saved_count, std::span<const Ref<Storage>> values,
                        std::span<const Tensor> seeds) const;
  // Makes the defined gradients the program's outputs, and says which they are.
  static std::vector<bool> ask_for(const Tensors& gradients, Recorder& traced,
                                   plan::Request& request);
  Guard watch(const std::function<void()>& sweep) const;
  Tensors gradients_of(ProgramRun& run, const std::vector<bool>& reached) const;
  RebuiltTape rebuild(const FunctionContext& context, std::span<const Ref<Storage>> values) const;

  std::optional<Tensors> replay_halves(const Halves& plan, const FunctionContext& context,
                                       Postponed& rest);
  Tensors trace_halves(Halves& plan, const FunctionContext& context,
                       const std::vector<bool>& later);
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
  std::map<std::vector<bool>, Halves> halves_;
  std::shared_ptr<const plan::Program> last_;
};

struct FoldedReplay final : Folded {
  std::shared_ptr<const ReplayedBackward> backward;

  std::vector<Ref<Node>> unfold(Node& hub) const override { return backward->unfold(hub); }
};

}  // namespace finegrad
