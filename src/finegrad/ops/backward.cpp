#include "finegrad/ops/backward.h"

#include "finegrad/ops/elementwise.h"

namespace finegrad {
namespace {

void relay_backward(Backward& b) { b.add(0, b.grad()); }
constexpr Rule kRelay{"copy", relay_backward};

Tensor flat(Ref<Root> buffer) {
  const int64_t size = buffer->storage->size;
  return {std::move(buffer), Layout::contiguous({size})};
}

bool same_positions(const LayoutData& a, const LayoutData& b) {
  return &a == &b || (a.contiguous && b.contiguous && a.numel == b.numel && a.sizes == b.sizes);
}

}  // namespace

Ref<Node> relay_node(const Layout& layout, DType dtype, const Edge& edge) {
  Ref<Node> node = Node::make(kRelay, 1, 0);
  node->dtype = dtype;
  node->size = layout->extent;
  node->layout = layout;
  node->edges()[0] = edge;
  return node;
}

Tensor with_history(const Tensor& x, const Edge& edge) {
  if (!edge.node) return x;
  if (x.layout() == edge.layout) {
    return {Root::make(Ref(&x.storage()), edge.node, edge.offset - x.offset()), x.layout(),
            x.offset(), edge.lineage};
  }
  if (x.layout()->may_overlap()) return with_history(clone(x), edge);
  return {Root::make(Ref(&x.storage()), relay_node(x.layout(), x.dtype(), edge), -x.offset()),
          x.layout(), x.offset()};
}

Root& Gradients::writable(int32_t slot, const Node& node) {
  Ref<Root>& buffer = buffers[slot];
  if (!buffer) {
    buffer = Root::make(zero_storage(node.dtype, node.size));
  } else if (!is_exclusive(*buffer) || (buffer->node && buffer->node->is_leaf())) {
    const Storage& shared = *buffer->storage;
    buffer = recorded || shared.size > kSingleThreaded
                 ? Ref(&clone(flat(buffer)).root())
                 : Root::make(constant_storage(shared.data, shared.dtype, shared.size));
  }
  return *buffer;
}

void Gradients::add(int32_t slot, const Edge& edge, const Tensor& gradient) {
  const Node& node = *edge.node;
  if (gradient.dtype() != node.dtype) return add(slot, edge, to(gradient, node.dtype));
  // In a trace every contribution is an addition, so that the first batches with the others.
  if (!buffers[slot] && recorder == nullptr && edge.layout->covers(node.size)) {
    if (gradient.storage().size == node.size && same_positions(*edge.layout, *gradient.layout()) &&
        gradient.root().kind == Root::Kind::Ordinary &&
        (create_graph ? !gradient.lineage() : !gradient.requires_grad())) {
      buffers[slot] = Ref(&gradient.root());
      return;
    }
    if (!create_graph && broadcasts_to(gradient.shape(), edge.layout->sizes)) {
      buffers[slot] = Root::make(new_storage(node.dtype, node.size));
      return run_copy({buffers[slot]->storage.get(), edge.layout.get(), 0}, gradient.view());
    }
  }
  Root& buffer = writable(slot, node);
  if (create_graph) return write(Write::Sum, {Ref(&buffer), edge.layout, edge.offset}, gradient);
  run_combine(Write::Sum, {buffer.storage.get(), edge.layout.get(), edge.offset}, gradient.view());
}

void Gradients::add(int32_t slot, Node& node, Ref<Root> buffer) {
  if (!buffers[slot]) {
    buffers[slot] = std::move(buffer);
    return;
  }
  const Tensor whole = flat(std::move(buffer));
  add(slot, {Ref(&node), whole.layout()}, whole);
}

Tensor Backward::target(size_t operand) const {
  const Edge& to = edge(operand);
  return {Ref(&sweep.writable(targets_[operand], *to.node)), to.layout, to.offset};
}

GradientRow Backward::row(size_t operand) const {
  const Edge& to = edge(operand);
  Ref<Root>& total = sweep.buffers[targets_[operand]];
  if (total || to.layout->numel != to.node->size) {
    return {sweep.writable(targets_[operand], *to.node).storage->at(to.offset), true};
  }
  total = Root::make(Storage::allocate(to.node->dtype, to.node->size));
  return {total->storage->data, false};
}

Tensor Backward::saved(size_t index) const {
  const Saved& values = node.saved()[index];
  return {Root::make(values.storage), values.layout, values.offset};
}

Tensor Backward::saved_operand(size_t index, size_t operand) const {
  return sweep.create_graph ? with_history(saved(index), edge(operand)) : saved(index);
}

Tensor Backward::saved_result(size_t index) const {
  if (!sweep.create_graph) return saved(index);
  return with_history(saved(index), {Ref(&node), node.layout, node.offset});
}

}  // namespace finegrad
