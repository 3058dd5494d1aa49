// A call of a custom function is a hub node with the edges and saved values, and a small node for
// each output that hands its gradient to the hub.
#include "finegrad/ops/function.h"

#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/postponing.h"
#include "finegrad/ops/views.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/pool_vector.h"

namespace finegrad {
namespace {

struct FunctionCall : Payload {
  // Where a saved tensor's history comes from.
  struct Source {
    int32_t input = -1;
    int32_t output = -1;
  };

  std::shared_ptr<Function> function;
  size_t output_count = 0;
  PoolVector<Source> sources;
};

// The edge to the hub keeps the output's position as its offset.
void output_backward(Backward& b) {
  const Edge& hub = b.edge(0);
  std::vector<Tensor>& parcel = b.sweep.parcels[b.target_slot(0)];
  parcel.resize(static_cast<const FunctionCall*>(hub.node->payload())->output_count);
  Tensor& gradient = parcel[hub.offset];
  gradient = gradient.defined() ? gradient + b.grad() : b.grad();
}
constexpr Rule kOutput{"output", output_backward};

Tensor as_output(const Tensor& values, Node& hub, int64_t position) {
  if (values.layout()->may_overlap()) return as_output(clone(detach(values)), hub, position);
  if (values.layout()->shift.amount) return as_output(pinned(values), hub, position);
  Ref<Node> node = Node::make(kOutput, 1, 0);
  node->dtype = values.dtype();
  node->size = values.layout()->extent;
  node->layout = values.layout();
  node->edges()[0] = {Ref(&hub), {}, position};
  return {Root::make(Ref(&values.storage()), std::move(node), -values.offset()), values.layout(),
          values.offset()};
}

PoolVector<Tensor> unpack(const Backward& b, const FunctionCall& call) {
  PoolVector<Tensor> saved(call.sources.size());
  for (size_t i = 0; i < saved.size(); ++i) {
    if (!b.node.saved()[i].storage) continue;
    const auto [input, output] = call.sources[i];
    saved[i] = input >= 0 ? b.saved_operand(i, input) : b.saved(i);
    if (output >= 0 && b.sweep.create_graph) saved[i] = as_output(saved[i], b.node, output);
  }
  return saved;
}

// `backward(function, context)` gives the gradients.
template <class F>
void run_hub(Backward& b, const F& backward) {
  const auto& call = *static_cast<const FunctionCall*>(b.node.payload());
  const std::vector<Tensor> grads = std::move(b.sweep.parcels.extract(b.slot).mapped());
  std::vector<bool> needs_grad(b.node.edge_count);
  for (size_t i = 0; i < needs_grad.size(); ++i) needs_grad[i] = b.wants(i);

  const std::vector<Tensor> results =
      backward(*call.function, {grads, unpack(b, call), needs_grad, b.node.edges()});
  if (results.size() != needs_grad.size()) {
    fail(call.function->name(), ": backward returned ", results.size(), " gradients for ",
         needs_grad.size(), " inputs");
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (!needs_grad[i] || !results[i].defined()) continue;
    const Dims& shape = b.edge(i).layout->sizes;
    if (!broadcasts_to(shape, results[i].shape())) {
      fail(call.function->name(), ": backward returned a gradient of shape ", results[i].shape(),
           " for input ", i, " of shape ", shape);
    }
    b.add(i, results[i]);
  }
}

void hub_backward(Backward& b) {
  run_hub(b, [](Function& function, const FunctionContext& context) {
    return function.backward(context);
  });
}
constexpr Rule kHub{"a custom function", hub_backward};

// The position in `tensors` of `x`, or else of a tensor with the same elements; -1 if there is
// none.
int32_t position_of(const Tensor& x, std::span<const Tensor> tensors) {
  int32_t alias = -1;
  for (int32_t i = 0; i < std::ssize(tensors); ++i) {
    const Tensor& other = tensors[i];
    if (!other.defined() || &other.storage() != &x.storage() || other.offset() != x.offset() ||
        !(other.layout() == x.layout())) {
      continue;
    }
    if (&other.root() == &x.root()) return i;
    if (alias < 0 || other.requires_grad()) alias = i;
  }
  return alias;
}

class Callables final : public Function {
 public:
  Callables(std::string name, std::function<Tensors(const FunctionContext&)> backward)
      : name_(std::move(name)), backward_(std::move(backward)) {}
  std::string_view name() const override { return name_; }
  Tensors backward(const FunctionContext& context) override { return backward_(context); }

 private:
  std::string name_;
  std::function<Tensors(const FunctionContext&)> backward_;
};

}  // namespace

Tensors Function::first_half(const FunctionContext& context, const std::vector<bool>& later,
                             Postponed& rest) {
  if (!is_separable()) return backward(context);
  rest.kept.assign(context.grads.begin(), context.grads.end());
  rest.finish = [this](const FunctionContext& others) { return backward(others); };
  std::vector<bool> now = context.needs_grad;
  for (size_t i = 0; i < now.size(); ++i) now[i] = now[i] && !later[i];
  return backward({context.grads, context.saved, now, context.edges});
}

Function* function_of(const Node& node) {
  if (node.rule != &kHub) return nullptr;
  return static_cast<const FunctionCall*>(node.payload())->function.get();
}

Function& function_of(const Payload& call) {
  return *static_cast<const FunctionCall&>(call).function;
}

std::shared_ptr<Payload> with_function(const Payload& call, std::shared_ptr<Function> function) {
  auto other = std::make_shared<FunctionCall>(static_cast<const FunctionCall&>(call));
  other->function = std::move(function);
  return other;
}

// The hub gets what is left as its function, and what was kept as its parcel.
bool run_function_half(Backward& b, const std::vector<bool>& later) {
  Postponed rest;
  run_hub(b, [&](Function& function, const FunctionContext& context) {
    return function.first_half(context, later, rest);
  });
  if (!rest.finish) return false;
  std::shared_ptr<Payload>& call = b.node.extras->payload;
  const auto finish = [keeps_alive = call, finish = std::move(rest.finish)](
                          const FunctionContext& context) { return finish(context); };
  call = with_function(
      *call, std::make_shared<Callables>(std::string(function_of(b.node)->name()), finish));
  for (const size_t i : rest.unread) b.node.saved()[i].clear();
  b.sweep.parcels[b.slot] = std::move(rest.kept);
  return true;
}

std::vector<Tensor> record_function(std::shared_ptr<Function> function,
                                    std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                                    std::span<const Tensor> saved) {
  std::vector<Tensor> results(outputs.begin(), outputs.end());
  const auto needs_grad = [](const Tensor& x) { return x.defined() && x.requires_grad(); };
  if (!modes.grad_enabled || std::ranges::none_of(inputs, needs_grad)) return results;

  const Ref<Node> hub = Node::make(kHub, inputs.size(), saved.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (needs_grad(inputs[i])) hub->edges()[i] = inputs[i].edge();
  }
  auto call = std::allocate_shared<FunctionCall>(PoolAllocator<FunctionCall>());
  call->function = std::move(function);
  call->output_count = outputs.size();
  call->sources.resize(saved.size());
  for (size_t i = 0; i < saved.size(); ++i) {
    if (!saved[i].defined()) continue;
    save(hub->saved()[i], saved[i]);
    if (!is_floating(saved[i].dtype())) continue;
    FunctionCall::Source& source = call->sources[i];
    source.input = position_of(saved[i], inputs);
    if (source.input < 0) source.output = position_of(saved[i], outputs);
  }
  hub->extend().payload = std::move(call);
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].defined() && is_floating(results[i].dtype())) {
      results[i] = as_output(results[i], *hub, static_cast<int64_t>(i));
    }
  }
  return results;
}

std::function<Tensors(const Tensors&)> custom_function(
    std::string name, std::function<Tensors(const Tensors& inputs, Tensors& saved)> forward,
    std::function<Tensors(const FunctionContext&)> backward) {
  return [function = std::make_shared<Callables>(std::move(name), std::move(backward)),
          forward = std::move(forward)](const Tensors& inputs) {
    Tensors saved;
    Tensors outputs;
    {
      const NoGrad forward_has_no_history;
      outputs = forward(inputs, saved);
    }
    return record_function(function, inputs, outputs, saved);
  };
}

}  // namespace finegrad
