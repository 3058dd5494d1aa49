// Where the pool's small blocks come from: slabs of one size class each, shared by all threads. A
// long tape then lies in few, large pages and in the order in which it was made.
#pragma once

#include "finegrad/tensor/pool.h"

namespace finegrad::pool {

// A list of `count` blocks of `kind * kGrain` bytes, or fewer; null if memory has run out.
Block* take_blocks(size_t kind, size_t count);

// Takes back a list of such blocks. A slab whose blocks are all back returns to the system.
void return_blocks(size_t kind, Block* list) noexcept;

// Asks for large pages, which the system may decline. `start` is aligned to `kLargePage`.
inline constexpr size_t kLargePage = size_t{2} << 20;
void prefer_large_pages(void* start, size_t bytes);

}  // namespace finegrad::pool
