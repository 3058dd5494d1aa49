// Elementwise ops composed from rows of the op table. They are PyTorch's of the same names.
#pragma once

#include <string_view>

#include "finegrad/tape/tensor.h"

namespace finegrad {

// x times an `alpha` argument of `op`, which must fit its dtype; `x` itself for 1.
Tensor scaled(std::string_view op, const Tensor& x, Scalar factor);

// One bound may be missing, or undefined.
Tensor clamp(const Tensor& x, std::optional<Scalar> low, std::optional<Scalar> high);
Tensor clamp_between(const Tensor& x, const Tensor& low, const Tensor& high);

Tensor lerp(const Tensor& start, const Tensor& end, double weight);
Tensor lerp(const Tensor& start, const Tensor& end, const Tensor& weight);
Tensor addcmul(const Tensor& x, const Tensor& a, const Tensor& b, Scalar factor = 1);
Tensor addcdiv(const Tensor& x, const Tensor& a, const Tensor& b, Scalar factor = 1);

Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value);
// `value` is 0-d.
Tensor masked_fill(const Tensor& x, const Tensor& mask, const Tensor& value);

// Of floating-point tensors.
Tensor isclose(const Tensor& x, const Tensor& y, double relative = 1e-5, double absolute = 1e-8);

// Infinities become the ends of the dtype's range, unless others are given.
Tensor nan_to_num(const Tensor& x, double nan = 0, std::optional<double> high = {},
                  std::optional<double> low = {});

}  // namespace finegrad
