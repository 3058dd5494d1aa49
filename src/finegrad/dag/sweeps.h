// The forward and backward passes of networks over raw memory, tile by tile and on all threads.
// The order of every sum is fixed by the wiring and the batch size, whatever the threads do.
#pragma once

#include "finegrad/dag/wiring.h"
#include "finegrad/tensor/dtype.h"

namespace finegrad::dag {

// One network of a pass. A gradient that is null is not computed.
struct Member {
  const Wiring* wiring = nullptr;
  const void* weight = nullptr;
  const void* bias = nullptr;
  void* grad_weight = nullptr;
  void* grad_bias = nullptr;
};

// Networks with the same numbers of inputs and results, on one batch. Results and all their
// gradients are row-major, with the member outermost.
struct Pass {
  std::span<const Member> members;
  DType dtype;
  int64_t batch;
  bool all_units;  // the results are those, and not only the outputs
};

// In the units of `threads_for`. A single sample costs about what a vector of them does.
inline int64_t work_of(int64_t edges, int64_t samples) {
  return edges * (samples < 8 ? 8 : samples) / 4;
}

// The elements that a member's tiles take, if each has this many rows.
int64_t tiles_size(int64_t rows, int64_t batch, DType dtype);

// Fills `results`, and the members' tiles of `values` unless that is null.
void sweep_forward(const Pass& pass, const void* x, void* results, void* values);

// Fills the members' gradients, and `grad_x` and the tiles of `grads` unless they are null. Without
// `grad_results`, it reads the `grads` of an earlier call, and only computes the members' own.
// It does not change `values`.
void sweep_backward(const Pass& pass, void* values, const void* grad_results, void* grads,
                    void* grad_x);

}  // namespace finegrad::dag
