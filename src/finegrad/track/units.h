// Sizes and times as people read them, and the measure by which tensors are ranked.
#pragma once

#include "finegrad/track/report.h"

namespace finegrad::track {

// "512 B", "1.5 MiB"
std::string format_bytes(int64_t bytes);
// "850 ns", "1.23 ms", "12.3 ms"
std::string format_time(int64_t nanoseconds);

// Bytes x idle nanoseconds: what moving the tensor away would save. Zero if it was not saved.
inline double idle_weight(const TensorRecord& tensor) {
  if (!tensor.idle) return 0;
  return static_cast<double>(tensor.nbytes) * static_cast<double>(tensor.idle->length());
}

}  // namespace finegrad::track
