// Random numbers from PyTorch's default generator, as a routine without inputs.
//
// Draws keep their order in a plan, so one that waited for a computed operand would hold up all
// later ones. Without operands they run first, and those of a step are one call of PyTorch's.
#pragma once

#include "finegrad/tape/tensor.h"

namespace finegrad::python {

// Each is the method of `torch.Tensor` that fills a tensor in place.
enum class Law : uint8_t {
  Uniform,      // from `first` to `second`
  Normal,       // with mean `first` and deviation `second`
  Exponential,  // with rate `first`
  Bernoulli,    // with probability `first`
  Integers,     // from `first` to before `second`
};

struct Distribution {
  Law law;
  double first = 0;
  double second = 1;

  bool operator==(const Distribution& other) const = default;
};

// False where the op must be left to PyTorch whole: on a device, and in a trace for export.
bool can_draw();

// The contiguous tensor that PyTorch would fill. Nothing may decline or throw after this, since
// PyTorch would then draw again.
Tensor draw(const Distribution& distribution, const Dims& shape, DType dtype);

}  // namespace finegrad::python
