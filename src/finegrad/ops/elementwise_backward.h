// The tape's side of the op table's ops.
#pragma once

#include "finegrad/ops/derivatives.h"
#include "finegrad/tape/node_block.h"

namespace finegrad {

extern const Rule kElementwise;

// The node for result = op(x, y), which saves only what the wanted derivatives read; null if the op
// has no gradient. An op of one operand ignores `y`.
template <int kArity>
[[gnu::always_inline]] inline Ref<Node> elementwise_node(Op op, Storage& result,
                                                         const Layout& layout, const Tensor& x,
                                                         const Tensor& y) {
  const auto& derivatives = kDerivativeReads[static_cast<int>(op)];
  unsigned reads = x.requires_grad() ? derivatives[0] : 0;
  if (kArity == 2 && y.requires_grad()) reads |= derivatives[1];
  if ((reads & Reads::kNoGradient) != 0) return {};
  reads &= Reads::kSaved;

  Node* node = make_bare_node(kElementwise, kArity, (reads & 1) + (reads >> 1 & 1) + (reads >> 2));
  node->dtype = result.dtype;
  node->code = static_cast<uint8_t>(op);
  node->reads = static_cast<uint8_t>(reads);
  node->size = result.size;
  new (&node->layout) Layout(layout);
  auto* edges = reinterpret_cast<Edge*>(node + 1);
  new (edges) Edge(x.edge());
  if (kArity == 2) new (edges + 1) Edge(y.edge());
  auto* slot = reinterpret_cast<Saved*>(edges + kArity);
  if ((reads & Reads::kX) != 0) (new (slot++) Saved)->hold(&x.storage(), x.layout(), x.offset());
  if (kArity == 2 && (reads & Reads::kY) != 0)
    (new (slot++) Saved)->hold(&y.storage(), y.layout(), y.offset());
  if ((reads & Reads::kResult) != 0) (new (slot) Saved)->hold(&result, layout, 0);
  return Ref(node);
}

}  // namespace finegrad
