// When the memory of a leaf was last written, which decides whether its views have their own
// gradient.
#pragma once

#include <span>

#include "finegrad/tape/tensor.h"

namespace finegrad::python {

struct Dated : Lender {
  uint64_t written_at = 0;
  uint32_t views_written = 0;  // the storage's then, which tells a date that is out of date

  void after_write(Root& root, bool recorded) override;
};

// Throws if `has_doubtful_gradient`.
void require_certain_gradient(std::span<const Tensor> outputs, std::span<const Tensor> views);

}  // namespace finegrad::python
