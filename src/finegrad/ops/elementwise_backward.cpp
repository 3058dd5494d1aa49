#include "finegrad/ops/elementwise_backward.h"

#include "finegrad/kernels/rows.h"
#include "finegrad/kernels/threads.h"
#include "finegrad/ops/postponing.h"
#include "finegrad/tensor/storage_block.h"

namespace finegrad {
namespace {

size_t saved_index(const Node& node, uint8_t which) {
  const unsigned before = node.reads & (which - 1U);
  return (before & 1) + (before >> 1);
}

[[gnu::noinline]] const void* copy_as_row(const Node& node, const Saved& saved, Ref<Storage>& row) {
  row = Storage::allocate(node.dtype, node.size);
  run_copy({row.get(), node.layout.get(), 0}, saved.view());
  return row->data;
}

// Points `args` at the saved values, as rows of the result's length or single numbers. Any other
// goes through one of `copies`, and without those gives false.
[[gnu::always_inline]] inline bool as_rows(Node& node, kernels::DerivativeArgs& args,
                                           Ref<Storage>* copies) {
  const Saved* saved = node.saved().data();
  const int shift = node.dtype == DType::Float32 ? 2 : 3;
  const auto next = [&](uint8_t which, const void*& values) __attribute__((always_inline)) {
    if ((node.reads & which) == 0) return true;
    const Saved& own = *saved++;
    values = own.storage->data + (own.offset << shift);
    if (own.layout->numel == node.size && own.layout->contiguous) return true;
    if (own.layout->numel == 1) {
      args.uniform |= which;
      return true;
    }
    if (copies != nullptr) values = copy_as_row(node, own, copies[which >> 1]);
    return copies != nullptr;
  };
  return node.layout->contiguous && next(Reads::kX, args.x) && next(Reads::kY, args.y) &&
         next(Reads::kResult, args.r);
}

[[gnu::noinline]] void run_threads(kernels::DerivativeKernel kernel, const Node& node,
                                   std::byte* out, const kernels::DerivativeArgs& args, bool add) {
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

[[gnu::always_inline]] inline void run_rows(const Node& node, int operand, std::byte* out,
                                            const kernels::DerivativeArgs& args, bool add) {
  const auto kernel = kernels::active.derivative[node.code][operand][static_cast<int>(node.dtype)];
  if (node.size <= kSingleThreaded) return kernel(out, args, node.size, add);
  run_threads(kernel, node, out, args, add);
}

[[gnu::noinline]] void add_from_row(Backward& b, int operand, const kernels::DerivativeArgs& args,
                                    bool passes) {
  if (passes) return b.add(operand, b.grad());
  Ref<Root> row = Root::make(Storage::allocate(b.node.dtype, b.node.size));
  run_rows(b.node, operand, row->storage->data, args, false);
  b.add(operand, {std::move(row), b.node.layout});
}

// `last` says that nothing reads the node's own gradient afterwards. An operand that `passes` gets
// that gradient as it is.
[[gnu::always_inline]] inline void add_by_kernel(Backward& b, int operand,
                                                 const kernels::DerivativeArgs& args, bool passes,
                                                 bool last) {
  const Node& node = b.node;
  const Edge& edge = b.edge(operand);
  if (!edge.layout->contiguous || edge.layout->numel != node.size) {
    return add_from_row(b, operand, args, passes);
  }
  const int32_t slot = b.target_slot(operand);
  Ref<Root>& target = b.sweep.buffers[slot];
  if (target || edge.node->size != node.size) {
    Root& total = target && is_exclusive(*target) ? *target : b.sweep.writable(slot, *edge.node);
    return run_rows(node, operand, total.storage->at(edge.offset), args, true);
  }
  if (passes) {
    target = b.buffer();
    return;
  }
  target = last && is_exclusive(*b.buffer())
               ? std::move(b.buffer())
               : make_root(make_storage(node.dtype, node.size), {}, 0);
  run_rows(node, operand, target->storage->data, args, false);
}

[[gnu::noinline]] void add_by_ops(Backward& b, int operand, uint8_t reads) {
  if ((reads & Reads::kGrad) == 0) return static_cast<void>(b.target(operand));
  const auto value = [&](uint8_t which) {
    if ((reads & which) == 0) return Tensor();
    const size_t index = saved_index(b.node, which);
    return which == Reads::kResult ? b.saved_result(index) : b.saved_operand(index, which >> 1);
  };
  b.add(operand, derivative(static_cast<Op>(b.node.code), operand, b.grad(), value(Reads::kX),
                            value(Reads::kY), value(Reads::kResult)));
}

template <int kOperand>
[[gnu::always_inline]] inline void add_operand(Backward& b, const kernels::DerivativeArgs* rows) {
  if (!b.wants(kOperand)) return;
  const auto op = static_cast<Op>(b.node.code);
  const uint8_t reads = kDerivativeReads[b.node.code][kOperand];
  if (rows == nullptr || (reads & Reads::kGrad) == 0) return add_by_ops(b, kOperand, reads);
  const bool passes = op == Op::Add || (op == Op::Sub && kOperand == 0);
  add_by_kernel(b, kOperand, *rows, passes, kOperand == 0 || !b.wants(0));
}

[[gnu::always_inline]] inline void add_operands(Backward& b, const kernels::DerivativeArgs* rows) {
  if (b.node.edge_count == 2) add_operand<1>(b, rows);
  add_operand<0>(b, rows);
}

// For a small op, copying operands into rows costs less than running the derivative's own ops.
[[gnu::noinline]] void add_strided(Backward& b) {
  kernels::DerivativeArgs args{b.buffer()->storage->data, nullptr, nullptr, nullptr, 0};
  Ref<Storage> copies[3];
  const bool copied =
      !b.sweep.recorded && b.node.size <= kSingleThreaded && as_rows(b.node, args, copies);
  add_operands(b, copied ? &args : nullptr);
}

[[gnu::flatten]] void elementwise_backward(Backward& b) {
  kernels::DerivativeArgs args{b.buffer()->storage->data, nullptr, nullptr, nullptr, 0};
  if (b.sweep.recorded || !as_rows(b.node, args, nullptr)) return add_strided(b);
  add_operands(b, &args);
}

}  // namespace

constinit const Rule kElementwise{"elementwise", elementwise_backward};

void keep_for_operand(Node& elementwise, size_t operand) {
  const uint8_t reads = elementwise.reads & kDerivativeReads[elementwise.code][operand];
  const std::span<Saved> saved = elementwise.saved();
  size_t kept = 0;
  for (const uint8_t which : {Reads::kX, Reads::kY, Reads::kResult}) {
    if ((reads & which) == 0) continue;
    const Saved& from = saved[saved_index(elementwise, which)];
    Saved& to = saved[kept++];
    if (&from == &to) continue;
    to.clear();
    to.hold(from.storage.get(), from.layout, from.offset);
  }
  for (Saved& unread : saved.subspan(kept)) unread.clear();
  elementwise.reads = reads;
}

}  // namespace finegrad
