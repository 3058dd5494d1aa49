#include "finegrad/ops/create.h"

#include <numeric>

#include "finegrad/ops/decisions.h"
#include "finegrad/ops/record.h"
#include "finegrad/ops/views.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/observer.h"
#include "finegrad/tensor/pool_vector.h"

namespace finegrad {
namespace {

Tensor filled(const Layout& layout, Scalar value, DType dtype) {
  if (value.dtype() != DType::Float64 && !value.as<bool>()) {
    return {Root::make(zero_storage(dtype, layout->numel)), layout};
  }
  if (layout->numel == 1 && !is_tracing())
    return {Root::make(constant_storage(value, dtype)), layout};
  Tensor result = allocate(layout, dtype);
  run_fill(result.view(), value);
  return result;
}

std::vector<View> views_of(std::span<const Tensor> tensors) {
  std::vector<View> views;
  for (const Tensor& x : tensors) views.push_back(x.view());
  return views;
}

}  // namespace

Tensor full(const Dims& shape, Scalar value, DType dtype) {
  FINEGRAD_NOTE_CALLER();
  return filled(Layout::contiguous(shape), value, dtype);
}

Tensor zeros(const Dims& shape, DType dtype) { return full(shape, 0, dtype); }
Tensor ones(const Dims& shape, DType dtype) { return full(shape, 1, dtype); }

Tensor full_like(const Tensor& model, Scalar value, DType dtype) {
  return filled(Layout::dense_like(model.layout()), value, dtype);
}

Tensor eye(int64_t rows, int64_t columns, DType dtype) {
  Tensor result = zeros({rows, columns}, dtype);
  run_fill(diagonal(result).view(), 1);
  return result;
}

Tensor arange(int64_t count) {
  if (count < 0) fail("arange: expected a count that is not negative, got ", count);
  const Ref<Storage> scratch = Storage::allocate(DType::Int64, count);
  auto* values = reinterpret_cast<int64_t*>(scratch->data);
  std::iota(values, values + count, 0);
  return from_bytes(values, {count}, DType::Int64);
}

Tensor from_bytes(const void* data, const Dims& shape, DType dtype) {
  const Layout layout = Layout::contiguous(shape);
  return {Root::make(constant_storage(data, dtype, layout->numel)), layout};
}

Tensor from_values(const void* data, int64_t count, const Dims& shape, DType dtype) {
  if (Layout::contiguous(shape)->numel != count) {
    fail("tensor: ", count, " values do not fill the shape ", shape);
  }
  return from_bytes(data, shape, dtype);
}

Tensor constant(Scalar value, DType dtype) {
  return {Root::make(constant_storage(value, dtype)), Layout()};
}

Tensor borrow(void* data, const Layout& layout, DType dtype, std::unique_ptr<Lender> lender) {
  return {Root::make(Storage::borrow(data, dtype, layout->extent, std::move(lender))), layout};
}

constinit thread_local Decisions* decisions = nullptr;

Array observe(const Tensor& x) {
  if (recorder != nullptr) trace_check(x.view());
  if (decisions != nullptr) decisions->read(x.view().array());
  return x.view().array();
}

std::vector<Tensor> run_routine(const std::shared_ptr<const Routine>& routine,
                                std::span<const OutputSpec> outputs,
                                std::span<const Tensor> inputs) {
  std::vector<Tensor> results;
  results.reserve(outputs.size());
  PoolVector<Array> arrays;
  arrays.reserve(outputs.size() + inputs.size());
  for (const OutputSpec& spec : outputs) {
    results.push_back(allocate(Layout::contiguous(spec.shape), spec.dtype));
    arrays.push_back(results.back().view().array());
  }
  for (const Tensor& x : inputs) arrays.push_back(x.view().array());
  const std::span<const Array> all = arrays;
  const Observed op(observer != nullptr ? routine->name() : "");
  try {
    const Unobserved inside;
    routine->run(all.first(outputs.size()), all.last(inputs.size()));
  } catch (...) {
    // Code that catches this has branched on values that no check would cover.
    refuse_replay(std::string(routine->name()) + " failed on the values that it was given");
    throw;
  }
  if (op) op.notes(results, inputs);
  if (recorder != nullptr) trace_call(routine, views_of(results), views_of(inputs));
  return results;
}

void trace_routine(const std::shared_ptr<const Routine>& routine, std::span<const Tensor> outputs,
                   std::span<const Tensor> inputs) {
  if (recorder == nullptr) return;
  for (const Tensor& x : outputs) recorder->declare(x.storage(), TraceBuffer::Origin::Result);
  trace_call(routine, views_of(outputs), views_of(inputs));
}

}  // namespace finegrad
