#include "finegrad/ops/product_queue.h"

#include <cstring>

#include "finegrad/kernels/rows.h"
#include "finegrad/ops/backward.h"

namespace finegrad {
namespace {

constexpr int64_t kThin = 16;
constexpr int64_t kSmallestOwed = 128;
// The factors that wait should stay in the cache, and be enough to hide one pass over the gradient.
constexpr int64_t kMostDepth = 128;
constexpr int64_t kMostHeld = int64_t{1} << 18;

void copy_to(const Storage& rows, int64_t offset, const MatrixView& matrix) {
  kernels::active.load[static_cast<int>(rows.dtype)](
      rows.at(offset), matrix.storage->at(matrix.offset), {matrix.rows, matrix.row_stride, nullptr},
      {matrix.columns, matrix.column_stride, nullptr});
}

bool same_place(const MatrixView& a, const MatrixView& b) {
  return a.offset == b.offset && a.rows == b.rows && a.columns == b.columns &&
         a.row_stride == b.row_stride && a.column_stride == b.column_stride;
}

}  // namespace

bool ProductQueue::suits(const MatrixView& a, const MatrixView& b) {
  // Copying the factors must cost less than reading and writing the gradient.
  const int64_t size = a.rows * b.columns;
  return a.columns > 0 && a.columns <= kThin && size >= kSmallestOwed * a.columns * a.columns;
}

bool ProductQueue::lines_up(const Owed& owed, const MatrixView& out, const MatrixView& a) {
  const int64_t step = owed.width == 1 ? out.offset - owed.out.offset : owed.step;
  return owed.depth == 1 && a.columns == 1 && a.row_stride == 1 && owed.out.columns == 1 &&
         out.columns == 1 && out.rows == owed.out.rows && out.row_stride == owed.out.row_stride &&
         std::abs(step) == 1 && out.offset == owed.out.offset + owed.width * step &&
         owed.width < out.row_stride &&
         std::memcmp(owed.a->data, a.storage->at(a.offset), a.rows * size_of(owed.a->dtype)) == 0;
}

ProductQueue::Owed& ProductQueue::owed_to(int32_t slot) {
  if (slot >= std::ssize(places_)) places_.resize(slot + 1, -1);
  if (places_[slot] < 0) {
    places_[slot] = static_cast<int32_t>(owed_.size());
    owed_.emplace_back();
  }
  return owed_[places_[slot]];
}

ProductQueue::Owed ProductQueue::open(const Node& node, const MatrixView& out, int64_t depth) {
  const int64_t room = std::clamp(kMostHeld / (out.rows + out.columns), depth, kMostDepth);
  const int64_t longest_line = out.columns == 1 ? out.row_stride : 0;
  return {.node = &node,
          .out = out,
          .room = room,
          .width = out.columns,
          .a = Storage::allocate(node.dtype, room * out.rows),
          .b = Storage::allocate(node.dtype, std::max(room * out.columns, longest_line))};
}

void ProductQueue::push(Gradients& sweep, int32_t slot, const Node& node, const MatrixView& out,
                        const MatrixView& a, const MatrixView& b) {
  if (out.rows == 1 && out.columns > 1) {
    return push(sweep, slot, node, out.transposed(), b.transposed(), a.transposed());
  }
  Owed& owed = owed_to(slot);
  if (lines_up(owed, out, a)) {
    if (owed.width == 1) owed.step = out.offset - owed.out.offset;
    return copy_to(*owed.b, owed.width++, b);
  }
  if (owed.depth != 0 &&
      (owed.step != 0 || !same_place(owed.out, out) || owed.depth + a.columns > owed.room)) {
    pay(sweep, slot, owed);
  }
  if (owed.depth == 0) owed = open(node, out, a.columns);
  copy_to(*owed.a, owed.depth * out.rows, a.transposed());
  copy_to(*owed.b, owed.depth * out.columns, b);
  owed.depth += a.columns;
}

void ProductQueue::pay(Gradients& sweep, int32_t slot, Owed& owed) {
  const Node& node = *owed.node;
  MatrixView out = owed.out;
  out.columns = owed.width;
  if (owed.step != 0) out.column_stride = 1;
  if (owed.step < 0) {
    out.offset -= owed.width - 1;
    for (int64_t i = 0, j = owed.width - 1; i < j; ++i, --j) {
      std::swap_ranges(owed.b->at(i), owed.b->at(i + 1), owed.b->at(j));
    }
  }
  const bool first = !sweep.buffers[slot] && out.rows * out.columns == node.size;
  if (first) sweep.buffers[slot] = Root::make(new_storage(node.dtype, node.size));
  out.storage = sweep.writable(slot, node).storage.get();
  run_product(first ? Write::Store : Write::Sum, out,
              {owed.a.get(), nullptr, 0, out.rows, owed.depth, 1, out.rows},
              {owed.b.get(), nullptr, 0, owed.depth, owed.width, owed.width, 1});
  owed = {};
}

void ProductQueue::settle(Gradients& sweep, int32_t slot) {
  pay(sweep, slot, owed_[std::exchange(places_[slot], -1)]);
}

}  // namespace finegrad
