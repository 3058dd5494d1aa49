#include <optional>

#include "finegrad/exec/steps.h"
#include "finegrad/kernels/threads.h"
#include "finegrad/tensor/pool.h"

namespace finegrad::exec {
namespace {

kernels::Matrix in_place(const plan::MatrixStream& stream, std::byte* start) {
  return {start, stream.rows.stride, stream.columns.stride};
}

// A lane's matrix as the kernel wants it: where it lies, or packed into scratch.
class Operand {
 public:
  Operand(const plan::MatrixStream& stream, DType dtype, std::byte* start)
      : stream_(stream), dtype_(dtype), start_(start) {
    if (stream.packed) packed_.emplace(stream.rows.count * stream.columns.count * size_of(dtype));
  }

  kernels::Matrix at(int64_t lane) const {
    if (!packed_) return in_place(stream_, start_ + stream_.lanes[lane] * size_of(dtype_));
    if (by_columns()) return {packed_->data(), 1, stream_.rows.count};
    return {packed_->data(), stream_.columns.count, 1};
  }

  void load() const {
    if (packed_)
      kernels::active.load[static_cast<int>(dtype_)](packed_->data(), start_, outer(), inner());
  }
  void store(Write write) const {
    if (!packed_) return;
    kernels::active.store[static_cast<int>(write)][static_cast<int>(dtype_)](
        start_, packed_->data(), outer(), inner());
  }

 private:
  // Packing copies along the side whose elements are neighbours.
  bool by_columns() const {
    return stream_.rows.table == nullptr && stream_.rows.stride == 1 && stream_.rows.count > 1;
  }
  const plan::Axis& outer() const { return by_columns() ? stream_.columns : stream_.rows; }
  const plan::Axis& inner() const { return by_columns() ? stream_.rows : stream_.columns; }

  const plan::MatrixStream& stream_;
  DType dtype_;
  std::byte* start_;
  std::optional<pool::Buffer> packed_;
};

kernels::ProductShape shape_of(const plan::Product& product) {
  return {product.out.rows.count, product.out.columns.count, product.a.columns.count};
}

void run_lanes(const plan::Product& product, const plan::Address* starts, const Memory& memory) {
  const Operand out(product.out, product.dtype, memory.at(starts[0]));
  const Operand a(product.a, product.dtype, memory.at(starts[1]));
  const Operand b(product.b, product.dtype, memory.at(starts[2]));
  const kernels::ProductShape shape = shape_of(product);
  const int64_t lanes = product.out.lanes.count;
  const int threads =
      product.parallel ? kernels::threads_for(lanes * (shape.m * shape.n * shape.k + 64)) : 1;
  a.load();
  b.load();
  kernels::parallel_for(lanes, threads, [&](int64_t begin, int64_t end) {
    for (int64_t lane = begin; lane < end; ++lane) {
      kernels::matmul(product.dtype, shape, out.at(lane), a.at(lane), b.at(lane),
                      product.add && !product.out.packed);
    }
  });
  out.store(product.add ? Write::Sum : Write::Store);
}

}  // namespace

Outcome run_step(const plan::ProductStep& step, const Memory& memory) {
  const plan::Product& product = *step.product;
  const plan::Address* starts = &memory.program.starts[step.starts];
  if (product.out.lanes.count != 1 || product.out.packed || product.a.packed || product.b.packed) {
    run_lanes(product, starts, memory);
    return Outcome::Done;
  }
  kernels::matmul(product.dtype, shape_of(product), in_place(product.out, memory.at(starts[0])),
                  in_place(product.a, memory.at(starts[1])),
                  in_place(product.b, memory.at(starts[2])), product.add);
  return Outcome::Done;
}

}  // namespace finegrad::exec
