// The logarithm of the gamma function, which likelihoods use, with derivatives of every order.
#pragma once

#include "finegrad/tape/tensor.h"

namespace finegrad {

// Throws unless every element is positive and finite.
Tensor lgamma(const Tensor& x);

}  // namespace finegrad
