// The few memory instructions that every op is made of. Each runs its kernel at once and, while
// tracing, adds itself to the trace. Callers have checked shapes and dtypes.
#pragma once

#include <span>

#include "finegrad/tensor/view.h"
#include "finegrad/trace/recorder.h"

namespace finegrad {

// Up to this many elements, no elementwise op is worth a second thread.
inline constexpr int64_t kSingleThreaded = 8192;

// For the result of an instruction.
inline Ref<Storage> new_storage(DType dtype, int64_t size) {
  Ref<Storage> storage = Storage::allocate(dtype, size);
  if (recorder != nullptr) recorder->declare(*storage, TraceBuffer::Origin::Result);
  return storage;
}
Ref<Storage> zero_storage(DType dtype, int64_t size);
Ref<Storage> constant_storage(const void* data, DType dtype, int64_t size);
Ref<Storage> constant_storage(Scalar value, DType dtype);

// out = op(in...), where the operands broadcast to `out`.
void run_map(Op op, const View& out, std::span<const View> in);
void trace_map(Op op, const View& out, std::span<const View> in);
inline void run_copy(const View& out, const View& in) { run_map(Op::Copy, out, {&in, 1}); }
void run_fill(const View& out, Scalar value);

// Combines `in` into `out`. Both broadcast, so this is also how to reduce.
void run_combine(Write write, const View& out, const View& in);

// The offsets that `indices` stand for. Throws IndexError, naming `op`, if one is out of range.
void run_index(std::string_view op, const View& out, const View& indices, const Bound& bound);

// As kernels::take and kernels::put. `offsets` is the whole of its storage.
void run_take(const View& out, const View& from, const View& offsets);
void run_put(Write write, const View& out, const View& offsets, const View& in);

// A matrix in a storage. It needs no interned layout, so transposing it is free.
struct MatrixView {
  Storage* storage;
  const Shift* shift;
  int64_t offset;
  int64_t rows, columns;
  int64_t row_stride, column_stride;

  MatrixView transposed() const {
    return {storage, shift, offset, columns, rows, column_stride, row_stride};
  }
};

// out = a b, or out += a b under Write::Sum.
void run_product(Write write, const MatrixView& out, const MatrixView& a, const MatrixView& b);

// Makes a replay depend on `view` holding what it holds now.
void trace_check(const View& view);

void trace_call(const std::shared_ptr<const Routine>& routine, std::span<const View> outputs,
                std::span<const View> inputs);

}  // namespace finegrad
