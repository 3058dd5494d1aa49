#include "finegrad/split/split_tape.h"

#include <cstring>
#include <unordered_set>

#include "finegrad/autograd/sweep.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/elementwise_backward.h"
#include "finegrad/ops/postponing.h"
#include "finegrad/ops/views.h"
#include "finegrad/tensor/error.h"

namespace finegrad {
namespace {

constexpr int64_t kManyNodes = 100;
constexpr int64_t kSmallNode = 16'384;
constexpr int64_t kSamples = 16;

std::string_view name_of(const Node& node) {
  if (node.rule == &kElementwise) return info(static_cast<Op>(node.code)).name;
  const Function* function = function_of(node);
  return function != nullptr ? function->name() : node.rule->name;
}

std::vector<Sweep::Held> saved_behind(std::span<const Tensor> outputs) {
  const History history(outputs);
  std::vector<Sweep::Held> held;
  for (const int32_t position : history.sequence()) {
    Node& node = *history.entries()[position].node;
    for (const Saved& saved : node.saved()) {
      if (saved.storage) held.push_back({&node, saved.view(), false});
    }
  }
  return held;
}

SavedTensor describe(const Sweep::Held& held) {
  const Storage& storage = *held.view.storage;
  const LayoutData& layout = *held.view.layout;
  std::string name = !held.is_gradient        ? "saved by "
                     : held.reader->is_leaf() ? "partial gradient of a weight"
                                              : "gradient for ";
  if (!held.reader->is_leaf()) name += name_of(*held.reader);
  return {std::move(name), layout.extent == storage.size ? layout.sizes : Dims{storage.size},
          storage.dtype, storage.size * size_of(storage.dtype)};
}

}  // namespace

SplitTape::SplitTape(std::span<const Tensor> outputs, std::vector<Ref<Node>> leaves,
                     size_t input_count, std::vector<Ref<Storage>> state)
    : leaf_count_(leaves.size()), state_(std::move(state)) {
  for (const Tensor& output : outputs) {
    shapes_.push_back(output.defined() ? output.shape() : Dims());
    const bool has_history = output.defined() && output.requires_grad();
    outputs_.push_back(has_history ? without_values(output.edge()) : Tensor());
  }
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!leaves[i]) continue;
    asked_.push_back({leaves[i], leaves[i]->layout});
    places_.push_back(i);
    if (i < input_count) first_weight_ = asked_.size();
  }
}

SplitTape::SplitTape(SplitTape&&) noexcept = default;
SplitTape& SplitTape::operator=(SplitTape&&) noexcept = default;
SplitTape::~SplitTape() = default;

void expect_stage(std::string_view pass, SplitStage stage, SplitStage expected) {
  if (stage == expected) return;
  if (stage == SplitStage::Spent)
    fail(pass, ": this `saved` is spent: a backward pass has freed it. Run forward again.");
  if (stage == SplitStage::Half)
    fail(pass, ": backward_input has already used this `saved`. Only backward_weight is left.");
  fail(pass, ": expected a `saved` that backward_input has seen. Run that first.");
}

void fail_for_changed_weight(std::string_view pass, std::string_view weight) {
  fail(pass, ": the weight '", weight, "' has changed since this `saved` was made. ",
       "Finish its backward passes before the optimizer's step.");
}

Tensors SplitTape::checked_seeds(std::string_view pass, std::span<const Tensor> seeds) const {
  expect_stage(pass, stage_, SplitStage::Fresh);
  if (seeds.size() != outputs_.size())
    fail(pass, ": expected a gradient for each of ", outputs_.size(), " outputs, got ",
         seeds.size());
  Tensors checked(seeds.size());
  for (size_t i = 0; i < seeds.size(); ++i) {
    if (!seeds[i].defined() || !outputs_[i].defined()) continue;
    if (!(seeds[i].shape() == shapes_[i])) {
      fail(pass, ": expected a gradient of shape ", shapes_[i], " for output ", i, ", got ",
           seeds[i].shape());
    }
    checked[i] = detach(seeds[i]);
  }
  return checked;
}

// The caller may write to a gradient, so each gets memory that nothing else can reach.
Tensors SplitTape::by_leaf(Tensors found) const {
  Tensors gradients(leaf_count_);
  for (size_t i = 0; i < found.size(); ++i) {
    const bool is_shared = found[i].defined() && !is_exclusive(found[i].root());
    gradients[places_[i]] = is_shared ? clone(std::exchange(found[i], {})) : std::move(found[i]);
  }
  return gradients;
}

Tensors SplitTape::backward(std::span<const Tensor> seeds) {
  const Tensors checked = checked_seeds("backward", seeds);
  stage_ = SplitStage::Spent;
  Tensors found = Sweep(std::exchange(outputs_, {}), asked_, {}).run(checked);
  return by_leaf(std::move(found));
}

Tensors SplitTape::backward_input(std::span<const Tensor> seeds) {
  Tensors checked = checked_seeds("backward_input", seeds);
  const bool has_weights = first_weight_ < asked_.size();
  for (Tensor& seed : checked) {
    if (has_weights && seed.defined()) seed = clone(seed);
  }
  stage_ = SplitStage::Spent;  // for good, if a rule throws
  auto sweep = std::make_unique<Sweep>(std::exchange(outputs_, {}), asked_, GradOptions{});
  Tensors found = sweep->run_first_half(checked, first_weight_);
  checked.clear();
  sweep_ = std::move(sweep);
  stage_ = SplitStage::Half;
  return by_leaf(std::move(found));
}

Tensors SplitTape::backward_weight() {
  expect_stage("backward_weight", stage_, SplitStage::Half);
  stage_ = SplitStage::Spent;
  Tensors found = std::exchange(sweep_, nullptr)->run_second_half();
  return by_leaf(std::move(found));
}

std::vector<SavedTensor> SplitTape::tensors() const {
  std::unordered_set<const Storage*> seen;
  for (const Ref<Storage>& storage : state_) seen.insert(storage.get());
  std::vector<SavedTensor> found;
  for (const Sweep::Held& held : sweep_ ? sweep_->held() : saved_behind(outputs_)) {
    if (held.view.storage->size != 0 && seen.insert(held.view.storage).second)
      found.push_back(describe(held));
  }
  return found;
}

bool is_fine_grained(const History& history) {
  return std::ranges::count_if(history.entries(), [](const History::Entry& entry) {
           return entry.order != 0 && entry.node->layout->numel <= kSmallNode;
         }) >= kManyNodes;
}

uint64_t stamp_of(const Array& weight, int64_t version) {
  uint64_t stamp = hash_mix(reinterpret_cast<uintptr_t>(weight.data), version);
  const int64_t count = weight.layout->dense ? weight.layout->numel : 0;
  const int64_t item = size_of(weight.dtype);
  for (int64_t i = 0; i < count; i += count / kSamples + 1) {
    uint64_t bits = 0;
    std::memcpy(&bits, weight.data + i * item, item);
    stamp = hash_mix(stamp, bits);
  }
  return stamp;
}

}  // namespace finegrad
