#include "finegrad/ops/elementwise_backward.h"

#include "finegrad/kernels/rows.h"
#include "finegrad/kernels/threads.h"
#include "finegrad/ops/backward.h"
#include "finegrad/ops/derivatives.h"

namespace finegrad {
namespace {

size_t saved_index(const Node& node, uint8_t which) {
  const unsigned before = node.reads & (which - 1U);
  return (before & 1) + (before >> 1);
}

// Points `args` at the saved values, if all are rows of the result's length or single numbers.
bool as_rows(Node& node, kernels::DerivativeArgs& args) {
  if (!node.layout->contiguous) return false;
  const void** values[] = {&args.x, &args.y, &args.r};
  const Saved* saved = node.saved().data();
  for (int k = 0; k < 3; ++k) {
    if ((node.reads >> k & 1) == 0) continue;
    const LayoutData& layout = *saved->layout;
    if (layout.numel != node.size || !layout.contiguous) {
      if (layout.numel != 1) return false;
      args.uniform |= 1U << k;
    }
    *values[k] = (saved++)->view().data();
  }
  return true;
}

void run_rows(const Node& node, int operand, std::byte* out, const kernels::DerivativeArgs& args,
              bool add) {
  const auto kernel = kernels::active.derivative[node.code][operand][static_cast<int>(node.dtype)];
  if (node.size <= kSingleThreaded) return kernel(out, args, node.size, add);
  const int threads = kernels::threads_for(2 * node.size);
  kernels::parallel_for(node.size, threads, [&](int64_t begin, int64_t end) {
    const auto from = [&](const void* row, bool uniform) -> const void* {
      if (row == nullptr || uniform) return row;
      return static_cast<const std::byte*>(row) + begin * size_of(node.dtype);
    };
    const kernels::DerivativeArgs part{from(args.g, false), from(args.x, (args.uniform & 1) != 0),
                                       from(args.y, (args.uniform & 2) != 0), from(args.r, false),
                                       args.uniform};
    kernel(out + begin * size_of(node.dtype), part, end - begin, add);
  });
}

// `last` says that nothing reads the node's own gradient afterwards.
void add_by_kernel(Backward& b, int operand, const kernels::DerivativeArgs& args, bool last) {
  const Node& node = b.node;
  const Edge& edge = b.edge(operand);
  const int32_t slot = b.target_slot(operand);
  const bool aligned = edge.layout->contiguous && edge.layout->numel == node.size;
  const bool first = aligned && !b.sweep.buffers[slot] && edge.node->size == node.size;
  if (aligned && !first) {
    std::byte* out = b.sweep.writable(slot, *edge.node).storage->at(edge.offset);
    return run_rows(node, operand, out, args, true);
  }
  Ref<Root> result = last && is_exclusive(*b.buffer())
                         ? std::move(b.buffer())
                         : Root::make(Storage::allocate(node.dtype, node.size));
  run_rows(node, operand, result->storage->data, args, false);
  if (first) {
    b.sweep.buffers[slot] = std::move(result);
  } else {
    b.add(operand, {std::move(result), node.layout});
  }
}

void add_by_ops(Backward& b, int operand, uint8_t reads) {
  const auto value = [&](uint8_t which) {
    if ((reads & which) == 0) return Tensor();
    const size_t index = saved_index(b.node, which);
    return which == Reads::kResult ? b.saved_result(index) : b.saved_operand(index, which >> 1);
  };
  b.add(operand, derivative(static_cast<Op>(b.node.code), operand, b.grad(), value(Reads::kX),
                            value(Reads::kY), value(Reads::kResult)));
}

void elementwise_backward(Backward& b) {
  const auto op = static_cast<Op>(b.node.code);
  kernels::DerivativeArgs args{b.buffer()->storage->data, nullptr, nullptr, nullptr, 0};
  const bool by_kernel = !b.sweep.recorded && as_rows(b.node, args);
  for (int operand = static_cast<int>(b.node.edge_count) - 1; operand >= 0; --operand) {
    if (!b.wants(operand)) continue;
    const uint8_t reads = kDerivativeReads[b.node.code][operand];
    if ((reads & Reads::kGrad) == 0) {
      b.target(operand);
    } else if (op == Op::Add || (op == Op::Sub && operand == 0)) {
      b.add(operand, b.grad());
    } else if (by_kernel) {
      add_by_kernel(b, operand, args, operand == 0 || !b.wants(0));
    } else {
      add_by_ops(b, operand, reads);
    }
  }
}

constexpr Rule kElementwise{"elementwise", elementwise_backward};

}  // namespace

void record_elementwise(Op op, const Tensor& result, const Tensor& x, const Tensor* y) {
  const auto& derivatives = kDerivativeReads[static_cast<int>(op)];
  uint8_t reads = x.requires_grad() ? derivatives[0] : 0;
  if (y != nullptr && y->requires_grad()) reads |= derivatives[1];
  if ((reads & Reads::kNoGradient) != 0) return;
  reads &= Reads::kSaved;

  const size_t count = (reads & 1) + (reads >> 1 & 1) + (reads >> 2);
  Node& node = attach(result, kElementwise, y == nullptr ? 1 : 2, count);
  node.code = static_cast<uint8_t>(op);
  node.reads = reads;
  if (x.requires_grad()) node.edges()[0] = x.edge();
  if (y != nullptr && y->requires_grad()) node.edges()[1] = y->edge();
  Saved* slot = node.saved().data();
  if ((reads & Reads::kX) != 0) save(*slot++, x);
  if (y != nullptr && (reads & Reads::kY) != 0) save(*slot++, *y);
  if ((reads & Reads::kResult) != 0) save(*slot, result);
}

}  // namespace finegrad
