// What an op needs to make its result and put it on the tape.
#pragma once

#include "finegrad/tape/tensor.h"
#include "finegrad/trace/primitives.h"

namespace finegrad {

// Uninitialised; `layout` is dense.
inline Tensor allocate(const Layout& layout, DType dtype) {
  return {Root::make(new_storage(dtype, layout->numel)), layout};
}

// Whether an op on these operands joins the tape.
template <class... Operands>
bool records(const Operands&... operands) {
  return (operands.requires_grad() || ...) && modes.grad_enabled;
}

// Gives a new result a node. The caller fills its edges and saved values.
inline Node& attach(const Tensor& result, const Rule& rule, size_t edges, size_t saved) {
  Root& root = result.root();
  root.node = Node::make(rule, edges, saved);
  Node& node = *root.node;
  node.dtype = root.storage->dtype;
  node.size = root.storage->size;
  node.layout = result.layout();
  return node;
}

inline void save(Saved& slot, const Tensor& x) { slot.hold(&x.storage(), x.layout(), x.offset()); }

// A new result under another dense layout. Unlike a view, it is the root's own tensor.
inline Tensor relabel(const Tensor& result, const Layout& layout) {
  return {Ref(&result.root()), layout};
}

// The values of `x` with the history that `edge`, of the same shape, stands for.
Tensor with_history(const Tensor& x, const Edge& edge);

// A node that passes its gradient, which has `layout`, on to `edge`.
Ref<Node> relay_node(const Layout& layout, DType dtype, const Edge& edge);

// The write behind every op in place, for operands of one dtype that broadcast. Only Write::Sum may
// name a position twice, unless `offsets` move the positions.
void write(Write mode, const Tensor& target, const Tensor& values, const Tensor& offsets = {});

// `x` at a fixed offset: a replay then checks that the indices which chose it are the same.
Tensor pinned(const Tensor& x);

// The elements of `from`, each moved on by its offset.
Tensor take(const Tensor& from, const Tensor& offsets);

}  // namespace finegrad
