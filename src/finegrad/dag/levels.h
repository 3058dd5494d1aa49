// A network in ordinary tensor ops, a few for each level. That is slower than its own loops, but it
// has derivatives of every order, and a plan of it can leave the CPU.
#pragma once

#include "finegrad/dag/wiring.h"
#include "finegrad/tape/tensor.h"

namespace finegrad::dag {

// Consecutive rows of one level that one set of ops computes, and their links.
struct Step {
  int64_t row, count;
  int64_t link, link_count;
  Activation activation;
  Aggregation aggregation;
  int64_t degree;  // of each row; -1 if it varies, which only that of a sum may
  bool has_gains;
};

// In order, after the inputs' rows.
std::vector<Step> steps_of(const Wiring& wiring, bool all_units);

// For each link of the steps, the place of its row within its step.
std::vector<int32_t> readers_within(const Wiring& wiring, std::span<const Step> steps);

// The operands have been checked.
Tensor evaluate_by_levels(const Wiring& wiring, const Tensor& x, const Tensor& weight,
                          const Tensor& bias, bool all_units);

// As an int64 vector.
Tensor index_tensor(std::span<const int32_t> numbers);

}  // namespace finegrad::dag
