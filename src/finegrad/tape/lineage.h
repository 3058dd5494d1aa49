// The bits of a `Lineage`: a serial for each of the first three view ops, and a mark for more.
#pragma once

#include <bit>

#include "finegrad/tape/node.h"

namespace finegrad {

inline constexpr int kSerialBits = 21;
inline constexpr Lineage kDeepLineage = Lineage{1} << (3 * kSerialBits);

// The bits that the serials of `lineage` take.
inline int serial_bits(Lineage lineage) {
  return (static_cast<int>(std::bit_width(lineage)) + kSerialBits - 1) / kSerialBits * kSerialBits;
}

// Of a view; a deep one's is that of its third ancestor from the root.
inline Lineage parent_of(Lineage lineage) {
  return lineage & ((Lineage{1} << (serial_bits(lineage) - kSerialBits)) - 1);
}

}  // namespace finegrad
