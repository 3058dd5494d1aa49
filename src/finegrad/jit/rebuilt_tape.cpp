#include "finegrad/jit/rebuilt_tape.h"

#include "finegrad/autograd/grad.h"
#include "finegrad/ops/record.h"

namespace finegrad {

Ref<Node> source_for(const FunctionContext& context, size_t input, const Layout& layout) {
  const Edge& edge = context.edges[input];
  return relay_node(layout, edge.node->dtype, modes.grad_enabled ? edge : Edge{});
}

Tensors RebuiltTape::sweep(const FunctionContext& context, std::span<const Tensor> seeds) const {
  const auto is_asked = [&](size_t input) { return sources[input] && context.needs_grad[input]; };
  std::vector<Ref<Node>> asked;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (is_asked(i)) asked.push_back(sources[i]);
  }
  Tensors found = leaf_gradients(outputs, asked, seeds, {.create_graph = modes.grad_enabled});
  Tensors gradients(sources.size());
  for (size_t i = 0, next = 0; i < sources.size(); ++i) {
    if (is_asked(i)) gradients[i] = std::move(found[next++]);
  }
  return gradients;
}

}  // namespace finegrad
