#include "finegrad/ops/product_queue.h"

#include <cstring>

#include "finegrad/kernels/rows.h"
#include "finegrad/ops/backward.h"

namespace finegrad {
namespace {

constexpr int64_t kThin = 16;
constexpr int64_t kSmallestOwed = 128;
constexpr size_t kMostBytesHeld = size_t{1} << 20;

void append(std::vector<std::byte>& rows, const MatrixView& matrix) {
  const DType dtype = matrix.storage->dtype;
  const size_t end = rows.size();
  rows.resize(end + matrix.rows * matrix.columns * size_of(dtype));
  kernels::active.load[static_cast<int>(dtype)](
      rows.data() + end, matrix.storage->at(matrix.offset),
      {matrix.rows, matrix.row_stride, nullptr}, {matrix.columns, matrix.column_stride, nullptr});
}

bool same_place(const MatrixView& a, const MatrixView& b) {
  return a.offset == b.offset && a.rows == b.rows && a.columns == b.columns &&
         a.row_stride == b.row_stride && a.column_stride == b.column_stride;
}

}  // namespace

bool ProductQueue::suits(const MatrixView& a, const MatrixView& b) {
  return a.columns > 0 && a.columns <= kThin && a.rows * b.columns >= kSmallestOwed;
}

bool ProductQueue::lines_up(const Owed& owed, const MatrixView& out, const MatrixView& a) {
  const int64_t step = owed.width == 1 ? out.offset - owed.out.offset : owed.step;
  return owed.depth == 1 && a.columns == 1 && a.row_stride == 1 && owed.out.columns == 1 &&
         out.columns == 1 && out.rows == owed.out.rows && out.row_stride == owed.out.row_stride &&
         std::abs(step) == 1 && out.offset == owed.out.offset + owed.width * step &&
         owed.width < out.row_stride &&
         std::memcmp(owed.a.data(), a.storage->at(a.offset), owed.a.size()) == 0;
}

void ProductQueue::push(Gradients& sweep, int32_t slot, const Node& node, const MatrixView& out,
                        const MatrixView& a, const MatrixView& b) {
  if (out.rows == 1 && out.columns > 1) {
    return push(sweep, slot, node, out.transposed(), b.transposed(), a.transposed());
  }
  Owed& owed = owed_[slot];
  if (lines_up(owed, out, a)) {
    if (owed.width++ == 1) owed.step = out.offset - owed.out.offset;
    return append(owed.b, b);
  }
  if (owed.depth != 0 && (owed.step != 0 || !same_place(owed.out, out) ||
                          owed.a.size() + owed.b.size() > kMostBytesHeld)) {
    pay(sweep, slot, owed);
  }
  owed.node = &node;
  owed.out = out;
  owed.width = out.columns;
  owed.depth += a.columns;
  append(owed.a, a.transposed());
  append(owed.b, b);
}

void ProductQueue::pay(Gradients& sweep, int32_t slot, Owed& owed) {
  const Node& node = *owed.node;
  const int64_t item = size_of(node.dtype);
  MatrixView out = owed.out;
  out.columns = owed.width;
  if (owed.step != 0) out.column_stride = 1;
  if (owed.step < 0) {
    out.offset -= owed.width - 1;
    for (int64_t i = 0, j = owed.width - 1; i < j; ++i, --j) {
      std::swap_ranges(&owed.b[i * item], &owed.b[(i + 1) * item], &owed.b[j * item]);
    }
  }
  const bool first = !sweep.buffers[slot] && out.rows * out.columns == node.size;
  if (first) sweep.buffers[slot] = Root::make(new_storage(node.dtype, node.size));
  out.storage = sweep.writable(slot, node).storage.get();
  const Ref<Storage> a = Storage::borrow(owed.a.data(), node.dtype, owed.depth * out.rows, nullptr);
  const Ref<Storage> b =
      Storage::borrow(owed.b.data(), node.dtype, owed.depth * owed.width, nullptr);
  run_product(first ? Write::Store : Write::Sum, out,
              {a.get(), nullptr, 0, out.rows, owed.depth, 1, out.rows},
              {b.get(), nullptr, 0, owed.depth, owed.width, owed.width, 1});
  owed.depth = owed.width = owed.step = 0;
  owed.a.clear();
  owed.b.clear();
}

void ProductQueue::flush(Gradients& sweep, int32_t slot) {
  const auto found = owed_.find(slot);
  if (found == owed_.end()) return;
  pay(sweep, slot, found->second);
  owed_.erase(found);
}

}  // namespace finegrad
