// A forward and a backward pass of the neuron_dag network by hand, on memory that is already there.
#pragma once

#include <cstdint>

// The batch is one sample or a multiple of 32. `values` has room for each unit and sample.
struct HandStep {
  int64_t count, batch;
  const int64_t* sources;
  const float *x, *weight, *bias, *grad;
  float *values, *out, *grad_x, *grad_weight, *grad_bias;

  void run() const;
};
