// New tensors, and the values of existing ones.
#pragma once

#include <memory>
#include <span>

#include "finegrad/tape/tensor.h"
#include "finegrad/trace/routine.h"

namespace finegrad {

Tensor full(const Dims& shape, Scalar value, DType dtype = modes.default_float);
Tensor zeros(const Dims& shape, DType dtype = modes.default_float);
Tensor ones(const Dims& shape, DType dtype = modes.default_float);
Tensor eye(int64_t rows, int64_t columns, DType dtype = modes.default_float);
// The int64 values 0 to count - 1.
Tensor arange(int64_t count);
// With the shape of `model`, and its order of dimensions in memory.
Tensor full_like(const Tensor& model, Scalar value, DType dtype);

// A copy of row-major values. A plan keeps them as a constant.
Tensor from_bytes(const void* data, const Dims& shape, DType dtype);
// The same, which throws unless `count` values fill the shape.
Tensor from_values(const void* data, int64_t count, const Dims& shape, DType dtype);

template <Element T>
Tensor tensor(std::span<const T> values, const Dims& shape) {
  return from_values(values.data(), std::ssize(values), shape, dtype_of<T>);
}
template <Element T>
Tensor tensor(std::initializer_list<T> values) {
  return tensor(std::span(values.begin(), values.size()), {static_cast<int64_t>(values.size())});
}

// A 0-d constant.
Tensor constant(Scalar value, DType dtype);

// Lent memory as a tensor, without a copy. Its storage runs from `data` to the layout's extent.
Tensor borrow(void* data, const Layout& layout, DType dtype, std::unique_ptr<Lender> lender);

// The memory of `x`, for code that is about to read it. A replay checks that it holds the same.
Array observe(const Tensor& x);

// The shape and dtype of a routine's output.
struct OutputSpec {
  Dims shape;
  DType dtype;
};

// Runs a routine into new contiguous tensors without history, and adds it to the trace. Give them
// a gradient with `record_function`.
std::vector<Tensor> run_routine(const std::shared_ptr<const Routine>& routine,
                                std::span<const OutputSpec> outputs,
                                std::span<const Tensor> inputs);

// Adds to the trace, if there is one, a routine that has already run. Each output is dense, and
// alone in a storage that the trace has not seen.
void trace_routine(const std::shared_ptr<const Routine>& routine, std::span<const Tensor> outputs,
                   std::span<const Tensor> inputs);

}  // namespace finegrad
