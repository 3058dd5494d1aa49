// How a storage and its elements share one block of the pool. Inline, for the few hot paths.
#pragma once

#include <new>

#include "finegrad/tensor/pool.h"
#include "finegrad/tensor/storage.h"

namespace finegrad {

// The elements follow the header, a whole cache line after its start.
inline constexpr size_t kStorageHeader = 64;
static_assert(sizeof(Storage) <= kStorageHeader);

inline size_t block_size(DType dtype, int64_t size) {
  return kStorageHeader + static_cast<size_t>(size * size_of(dtype));
}

// `size` is too small to overflow.
[[gnu::always_inline]] inline Ref<Storage> make_storage(DType dtype, int64_t size) {
  auto* block = static_cast<std::byte*>(pool::allocate(block_size(dtype, size)));
  return Ref(new (block) Storage{
      .dtype = dtype, .size = size, .data = block + kStorageHeader, .lender = {}});
}

[[gnu::always_inline]] inline void destroy_storage(Storage* storage) noexcept {
  const size_t bytes = block_size(storage->dtype, storage->lent ? 0 : storage->size);
  storage->~Storage();
  pool::release(storage, bytes);
}

}  // namespace finegrad
