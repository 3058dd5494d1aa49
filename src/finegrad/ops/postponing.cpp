#include "finegrad/ops/postponing.h"

#include "finegrad/ops/elementwise_backward.h"

namespace finegrad {

// Other rules either compute their gradients in one pass, or only move them.
bool run_first_half(Backward& b, const std::vector<bool>& later) {
  Node& node = b.node;
  if (function_of(node) != nullptr) return run_function_half(b, later);
  if (node.rule != &kProduct && node.rule != &kElementwise) {
    node.rule->backward(b);
    return false;
  }
  std::vector<int32_t> targets;
  for (size_t i = 0; i < later.size(); ++i)
    targets.push_back(later[i] ? Gradients::kUnwanted : b.target_slot(i));
  // While it is shared, the rule leaves the gradient as it is.
  const Ref<Root> gradient = b.buffer();
  Backward first(b.sweep, node, b.slot, targets.data());
  node.rule->backward(first);

  if (node.rule == &kElementwise) {
    keep_for_operand(node, later[0] ? 0 : 1);
    return true;
  }
  // A product saves each factor in the place of the operand whose gradient reads it.
  for (size_t i = 0; i < node.saved_count; ++i) {
    if (!later[i]) node.saved()[i].clear();
  }
  return true;
}

void release(Node& node) {
  const bool is_hub = function_of(node) != nullptr;
  if (is_hub) node.extras->payload = with_function(*node.payload(), nullptr);
  for (Saved& saved : node.saved()) saved.clear();
  node.released = node.released || is_hub || node.saved_count != 0;
}

}  // namespace finegrad
