#include "finegrad/kernels/op.h"

#include <limits>

namespace finegrad {

Scalar identity_of(Write write, DType dtype) {
  if (write != Write::Max && write != Write::Min) return write == Write::Product ? 1 : 0;
  return with_type(dtype, [&]<class T>(T) {
    using Limits = std::numeric_limits<T>;
    if constexpr (Limits::has_infinity) {
      return Scalar(write == Write::Max ? -Limits::infinity() : Limits::infinity());
    } else {
      return Scalar(write == Write::Max ? Limits::min() : Limits::max());
    }
  });
}

}  // namespace finegrad
