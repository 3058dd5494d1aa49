#include "finegrad/nn/span_loop.h"

#include "finegrad/kernels/threads.h"
#include "finegrad/nn/packed_routine.h"
#include "finegrad/ops/create.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/pool_vector.h"

namespace finegrad {
namespace {

// A guess: a loop worth writing by hand does more than one cheap op on each element.
constexpr int64_t kWorkPerElement = 16;

PoolVector<Array> at(std::span<const LaneArray> arguments, int64_t lane) {
  PoolVector<Array> arrays;
  arrays.reserve(arguments.size());
  for (const LaneArray& argument : arguments) arrays.push_back(argument[lane]);
  return arrays;
}

template <class T>
PoolVector<Span<T>> spans_of(std::span<const Array> arrays) {
  PoolVector<Span<T>> spans;
  spans.reserve(arrays.size());
  for (const Array& array : arrays) {
    const std::span elements(reinterpret_cast<T*>(array.data), array.layout->numel);
    spans.push_back({elements, array.layout->sizes});
  }
  return spans;
}

}  // namespace

template <std::floating_point T>
class SpanLoop<T>::Loop final : public PackedRoutine {
 public:
  Loop(std::string name, Body body) : name_(std::move(name)), body_(std::move(body)) {}
  std::string_view name() const override { return name_; }

  void run_lanes(int64_t count, std::span<const LaneArray> outputs,
                 std::span<const LaneArray> inputs) const override {
    int64_t elements = 0;
    for (const LaneArray& input : inputs) elements += input.first.layout->numel;
    const int threads = kernels::threads_for(count * elements * kWorkPerElement);
    kernels::parallel_for(count, threads, [&](int64_t begin, int64_t end) {
      for (int64_t lane = begin; lane < end; ++lane) run(at(outputs, lane), at(inputs, lane));
    });
  }

 private:
  void run_packed(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    body_(spans_of<const T>(inputs), spans_of<T>(outputs));
  }

  std::string name_;
  Body body_;
};

template <std::floating_point T>
SpanLoop<T>::SpanLoop(std::string name, Body body)
    : loop_(std::make_shared<const Loop>(std::move(name), std::move(body))) {}

template <std::floating_point T>
Tensors SpanLoop<T>::operator()(const Tensors& inputs, const std::vector<Dims>& shapes) const {
  for (const Tensor& x : inputs) {
    if (!x.defined() || x.dtype() != dtype_of<T>) {
      fail(loop_->name(), ": expected tensors of ", name_of(dtype_of<T>), ", got ",
           x.defined() ? name_of(x.dtype()) : "an undefined one");
    }
    if (modes.grad_enabled && x.requires_grad()) {
      fail(loop_->name(), ": a loop over spans has no derivative, but its input requires a ",
           "gradient; call it in the forward of a custom_function, or detach the input");
    }
  }
  PoolVector<OutputSpec> outputs;
  for (const Dims& shape : shapes) outputs.push_back({shape, dtype_of<T>});
  return run_routine(loop_, outputs, inputs);
}

template class SpanLoop<float>;
template class SpanLoop<double>;

}  // namespace finegrad
