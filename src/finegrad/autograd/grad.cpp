#include "finegrad/autograd/grad.h"

#include "finegrad/autograd/sweep.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/views.h"
#include "finegrad/tensor/error.h"

namespace finegrad {
namespace {

constexpr Rule kLeaf{"leaf", nullptr};

}  // namespace

std::vector<Tensor> grad(std::span<const Tensor> outputs, std::span<const Tensor> inputs,
                         std::span<const Tensor> seeds, GradOptions options) {
  std::vector<Edge> asked;
  for (const Tensor& input : inputs) {
    if (!input.requires_grad()) fail("grad: input ", asked.size(), " does not require a gradient");
    asked.push_back(input.edge());
  }
  std::vector<Tensor> results = Sweep(outputs, asked, options).run(seeds);
  const GradMode mode(options.create_graph);
  for (Tensor& result : results) {
    if (result.defined() && !is_exclusive(result.root())) result = clone(result);
  }
  return results;
}

Tensor without_values(const Edge& edge) {
  return {Root::make(Storage::allocate(edge.node->dtype, 0), edge.node), edge.layout, edge.offset,
          edge.lineage};
}

std::vector<Tensor> leaf_gradients(std::span<const Tensor> outputs,
                                   std::span<const Ref<Node>> leaves, std::span<const Tensor> seeds,
                                   GradOptions options) {
  const std::vector<Edge> asked = whole_leaves(leaves);
  return Sweep(outputs, asked, options).run(seeds);
}

void backward(std::span<const Tensor> outputs, std::span<const Tensor> seeds, GradOptions options) {
  refuse_replay("it calls backward, which adds to the gradients that leaves keep");
  Sweep(outputs, std::nullopt, options).run(seeds);
}

Tensor make_leaf(const Tensor& x, std::shared_ptr<Leaf> leaf) {
  if (!is_floating(x.dtype())) {
    fail("only floating-point tensors can require a gradient, not ", name_of(x.dtype()));
  }
  if (x.layout()->may_overlap()) return make_leaf(clone(detach(x)), std::move(leaf));
  if (x.layout()->shift.amount) return make_leaf(pinned(x), std::move(leaf));
  Ref<Node> node = Node::make(kLeaf, 0, 0);
  node->dtype = x.dtype();
  node->size = x.layout()->extent;
  node->layout = x.layout();
  node->code = leaf->has_history ? 0 : 1;
  node->extend().payload = std::move(leaf);
  return {Root::make(Ref(&x.storage()), std::move(node), -x.offset()), x.layout(), x.offset()};
}

Leaf* as_leaf(const Node* node) {
  return node != nullptr && node->is_leaf() ? static_cast<Leaf*>(node->payload()) : nullptr;
}

std::function<void()> add_hook(const Tensor& x, Hook hook) {
  if (!x.requires_grad()) fail("a hook needs a tensor that requires a gradient");
  refuse_replay("it registers a hook on a tensor");
  std::shared_ptr<Hooks>& hooks = x.root().node->extend().hooks;
  if (!hooks) hooks = std::make_shared<Hooks>();
  Edge edge = x.edge();
  edge.node = {};
  const auto entry = hooks->emplace(hooks->end(), std::move(edge), std::move(hook));
  return [list = std::make_shared<std::weak_ptr<Hooks>>(hooks), entry] {
    if (const auto alive = std::exchange(*list, {}).lock()) alive->erase(entry);
  };
}

Tensor& Tensor::set_requires_grad(bool wanted) & {
  if (wanted == requires_grad()) return *this;
  if (!wanted && !root_->node->is_leaf()) {
    fail("requires_grad can be turned off only on a leaf; detach this tensor instead");
  }
  return *this = wanted ? make_leaf(*this) : detach(*this);
}

void Tensor::backward() const { finegrad::backward({this, 1}); }

Tensor Tensor::grad() const {
  const Leaf* leaf = as_leaf(root().node.get());
  return leaf != nullptr && !lineage_ ? leaf->grad : Tensor();
}

void Tensor::clear_grad() const {
  if (Leaf* leaf = as_leaf(root().node.get())) leaf->grad = Tensor();
}

}  // namespace finegrad
