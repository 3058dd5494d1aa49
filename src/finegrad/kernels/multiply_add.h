// out += x * y over rows where they lie. It is most of the work of sums of products and of their
// gradients, which would otherwise pass through scratch three times.
#pragma once

#include "finegrad/kernels/rows.h"

namespace finegrad::kernels {

// A part of a tile: its rows, each of them contiguous (stride 1) or one element (stride 0).
struct Rows {
  void* base;
  Axis rows;
  int64_t stride;
};

// `x` has stride 1. Rows are taken in order, and round as a product and then a sum do. An `out` of
// stride 0 gets each row's total, summed in any order.
using MultiplyAddKernel = void (*)(const Rows& out, const Rows& x, const Rows& y, int64_t columns);

// For floating-point dtypes.
extern MultiplyAddKernel multiply_add[kDTypeCount];

// Fills that table for the target that Highway has chosen.
void install_multiply_add();

}  // namespace finegrad::kernels
