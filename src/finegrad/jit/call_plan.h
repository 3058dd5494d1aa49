// A recorded call: its program, and how to dress that program's outputs as the tensors, histories
// and writes that the call produced.
#pragma once

#include "finegrad/jit/replayed_backward.h"

namespace finegrad {

// Storages are numbered: the inputs', then the program's outputs.
struct CallPlan final : Replayer {
  struct Input {
    DType dtype;
    Layout layout;
    bool requires_grad;
    bool read_only;
    Id written = kNoId;  // the root that holds its new values
  };
  // A root that the call made, or the new state of an input's.
  struct RootRecord {
    Id storage;
    Root::Kind kind = Root::Kind::Ordinary;
    int64_t start = 0;  // with `size`, the part of the storage that its gradient covers
    int64_t size = 0;
  };
  struct Output {
    Id root;           // an input's, or one of `roots` counted on from them
    Id shift = kNoId;  // a storage with an amount to add to `offset`
    Layout layout;
    int64_t offset = 0;
    Lineage lineage = {};
  };
  struct Part {
    std::shared_ptr<ReplayedBackward> backward;
    std::vector<Id> inputs;
    std::vector<Id> roots;
    std::vector<Id> saved;                       // storages; the arena comes before them
    std::vector<std::shared_ptr<Folded>> folds;  // the payload of each root's node
  };

  std::optional<std::vector<Tensor>> run(std::span<const Tensor> arguments) override;
  std::string miss() const override { return last_miss.reason; }
  uint32_t miss_site() const override { return last_miss.place; }
  PlanSummary forward_summary() const override { return summarise(*program); }
  PlanSummary backward_summary() const override;
  std::string describe() const override;

  // The two ends of `run`, for a host that runs the program elsewhere. Apart from `write` and the
  // shifts of outputs, they read no element.
  bool accepts(std::span<const Tensor> arguments);
  std::vector<Tensor> dress(std::span<const Tensor> arguments, const Ref<Storage>& arena,
                            std::span<const Ref<Storage>> computed,
                            void (*write)(const Tensor& input, const Tensor& values)) const;

  std::shared_ptr<const plan::Program> program;
  ReplayOptions options;
  std::vector<Input> inputs;
  std::vector<RootRecord> roots;
  std::vector<Output> outputs;
  std::vector<Part> parts;
  exec::Miss last_miss;

 private:
  // Why these arguments do not fit, or nothing.
  std::string_view objection(std::span<const Tensor> arguments) const;
};

}  // namespace finegrad
