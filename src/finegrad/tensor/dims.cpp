#include "finegrad/tensor/dims.h"

#include <ostream>

#include "finegrad/tensor/error.h"

namespace finegrad {

void Dims::too_many() { fail("a tensor may have at most ", kMaxRank, " dimensions"); }

std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '[';
  for (int i = 0; i < dims.size(); ++i) out << (i == 0 ? "" : ", ") << dims[i];
  return out << ']';
}

int wrap_dim(std::string_view op, int64_t dim, int rank) {
  const int count = std::max(rank, 1);
  if (dim < -count || dim >= count) {
    fail<IndexError>(op, ": expected a dimension from ", -count, " to ", count - 1, ", got ", dim);
  }
  return static_cast<int>(dim < 0 ? dim + count : dim);
}

Dims broadcast_shapes(std::string_view op, const Dims& a, const Dims& b) {
  const Dims& shorter = a.size() < b.size() ? a : b;
  Dims shape = a.size() < b.size() ? b : a;
  const int lead = shape.size() - shorter.size();
  for (int i = 0; i < shorter.size(); ++i) {
    int64_t& size = shape[lead + i];
    if (size == 1) {
      size = shorter[i];
    } else if (shorter[i] != 1 && shorter[i] != size) {
      fail(op, ": shapes ", a, " and ", b, " do not broadcast");
    }
  }
  return shape;
}

bool broadcasts_to(const Dims& from, const Dims& to) {
  const int lead = to.size() - from.size();
  if (lead < 0) return false;
  for (int i = 0; i < from.size(); ++i) {
    if (from[i] != 1 && from[i] != to[lead + i]) return false;
  }
  return true;
}

}  // namespace finegrad
