// The tape of one forward pass, for a caller who runs its backward at once or in two halves.
#pragma once

#include <memory>
#include <string>

#include "finegrad/ops/function.h"

namespace finegrad {

class History;
class Sweep;

// Memory that is kept for a backward pass.
struct SavedTensor {
  std::string name;  // such as "saved by matmul" or "gradient for matmul"
  Dims shape;
  DType dtype;
  int64_t nbytes;
};

enum class SplitStage : uint8_t { Fresh, Half, Spent };

// The errors of a pass that comes out of turn, and of one that comes after an optimizer's step.
void expect_stage(std::string_view pass, SplitStage stage, SplitStage expected);
[[noreturn]] void fail_for_changed_weight(std::string_view pass, std::string_view weight);

class SplitTape {
 public:
  // `leaves` are the nodes of `input_count` inputs, null for one that needs no gradient, and then
  // those of the weights. `state` is memory that outlives the call anyway, and is not listed.
  SplitTape(std::span<const Tensor> outputs, std::vector<Ref<Node>> leaves, size_t input_count,
            std::vector<Ref<Storage>> state);
  SplitTape(SplitTape&&) noexcept;
  SplitTape& operator=(SplitTape&&) noexcept;
  ~SplitTape();

  // Each of these gives a tensor for each leaf, undefined for those that it does not reach or that
  // are not its concern. `seeds` has one for each output, undefined for none; they are neither
  // changed nor kept. Bad seeds and a wrong order are errors that change nothing.
  Tensors backward(std::span<const Tensor> seeds);
  Tensors backward_input(std::span<const Tensor> seeds);
  Tensors backward_weight();

  bool is_spent() const { return stage_ == SplitStage::Spent; }
  // Each storage that a pass to come will read, once.
  std::vector<SavedTensor> tensors() const;

 private:
  Tensors checked_seeds(std::string_view pass, std::span<const Tensor> seeds) const;
  Tensors by_leaf(Tensors found) const;

  SplitStage stage_ = SplitStage::Fresh;
  std::vector<Dims> shapes_;  // of the outputs
  Tensors outputs_;           // without values; undefined where there is no history
  std::vector<Edge> asked_;
  std::vector<size_t> places_;  // of those among the leaves
  size_t leaf_count_;
  size_t first_weight_ = 0;  // in `asked_`
  std::vector<Ref<Storage>> state_;
  std::unique_ptr<Sweep> sweep_;
};

// Whether a plan would repay its coarser use of memory: the tape has many small nodes.
bool is_fine_grained(const History& history);

// Changes when a weight is written, and nearly always when its memory is changed unseen.
uint64_t stamp_of(const Array& weight, int64_t version);

}  // namespace finegrad
