// The op table's derivatives: what each reads, and each as recorded ops.
#pragma once

#include <array>

#include "finegrad/tape/tensor.h"

namespace finegrad {

// What a derivative is made of, as bits.
struct Reads {
  static constexpr uint8_t kX = 1, kY = 2, kResult = 4, kGrad = 8, kNoGradient = 16;
  static constexpr uint8_t kSaved = kX | kY | kResult;
};

// [op][operand]. A derivative without kGrad is zero.
extern const std::array<std::array<uint8_t, 2>, kOpCount> kDerivativeReads;

// The gradient of one operand, in the shape of the result. Values that it does not read may be
// undefined.
Tensor derivative(Op op, int operand, const Tensor& grad, const Tensor& x, const Tensor& y,
                  const Tensor& result);

}  // namespace finegrad
