// Plain loops over raw memory, as the forward or the backward of a custom function.
#pragma once

#include "finegrad/ops/function.h"

namespace finegrad {

// A tensor's elements in row-major order.
template <class T>
struct Span : std::span<T> {
  const Dims& shape;
};

template <class T>
using InputSpans = std::span<const Span<const T>>;
template <class T>
using OutputSpans = std::span<const Span<T>>;

// Runs a loop on tensors of `T`, float or double. A replay runs it again, and several threads may
// at once, so it must depend only on its inputs and write only to its outputs, which hold zeros.
template <std::floating_point T>
class SpanLoop {
 public:
  using Body = std::function<void(InputSpans<T> inputs, OutputSpans<T> outputs)>;

  SpanLoop(std::string name, Body body);

  // Returns an output of each of `shapes`. It has no derivative, so it throws if it would need one.
  Tensors operator()(const Tensors& inputs, const std::vector<Dims>& shapes) const;

 private:
  class Loop;
  std::shared_ptr<const Loop> loop_;
};

}  // namespace finegrad
