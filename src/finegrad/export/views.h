// Strided walks as slices, reshapes and windows of a tensor.
#pragma once

#include "finegrad/export/terms.h"

namespace finegrad::exporting {

// A tensor whose elements are numbered from 0 without gaps, in some order of its dimensions.
struct Numbered {
  Term term;
  Shape strides;
  bool may_change = false;  // in place, later on

  static Numbered in_order(Term term);
  int64_t size() const { return numel(term.shape); }
};

// The elements that a strided walk visits, in its `moving_shape`. Unless a stride is negative it
// shares the memory of a tensor that is contiguous and numbered in order.
Term view(Writer& out, const Numbered& source, const Walk& walk);

}  // namespace finegrad::exporting
