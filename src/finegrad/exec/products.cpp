#include <optional>

#include "finegrad/exec/steps.h"
#include "finegrad/kernels/threads.h"
#include "finegrad/tensor/pool.h"

namespace finegrad::exec {
namespace {

// A lane's matrix as the kernel wants it: where it lies, or packed into scratch.
class Operand {
 public:
  Operand(const plan::MatrixStream& stream, DType dtype, const Memory& memory)
      : stream_(stream), dtype_(dtype), start_(memory.at(stream.start)) {
    if (stream.packed) packed_.emplace(stream.rows.count * stream.columns.count * size_of(dtype));
  }

  kernels::Matrix at(int64_t lane) const {
    if (!packed_) {
      return {start_ + plan::position(stream_.lanes, lane) * size_of(dtype_), stream_.rows.stride,
              stream_.columns.stride};
    }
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

}  // namespace

Outcome run_step(const plan::ProductStep& step, const Memory& memory) {
  const Operand out(step.out, step.dtype, memory);
  const Operand a(step.a, step.dtype, memory);
  const Operand b(step.b, step.dtype, memory);
  const kernels::ProductShape shape{step.out.rows.count, step.out.columns.count,
                                    step.a.columns.count};
  const int64_t lanes = step.out.lanes.count;
  const int threads =
      step.parallel ? kernels::threads_for(lanes * (shape.m * shape.n * shape.k + 64)) : 1;
  a.load();
  b.load();
  kernels::parallel_for(lanes, threads, [&](int64_t begin, int64_t end) {
    for (int64_t lane = begin; lane < end; ++lane) {
      kernels::matmul(step.dtype, shape, out.at(lane), a.at(lane), b.at(lane),
                      step.add && !step.out.packed);
    }
  });
  out.store(step.add ? Write::Sum : Write::Store);
  return Outcome::Done;
}

}  // namespace finegrad::exec
