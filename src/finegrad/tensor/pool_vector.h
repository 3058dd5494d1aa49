// A vector in the pool's memory, for lists that every op or every sweep makes anew.
#pragma once

#include <vector>

#include "finegrad/tensor/pool.h"

namespace finegrad {

template <class T>
struct PoolAllocator {
  using value_type = T;  // NOLINT(readability-identifier-naming): the standard's name

  PoolAllocator() = default;
  template <class U>
  PoolAllocator(const PoolAllocator<U>& /*other*/) {}

  T* allocate(size_t count) { return static_cast<T*>(pool::allocate(count * sizeof(T))); }
  void deallocate(T* block, size_t count) noexcept { pool::release(block, count * sizeof(T)); }
  bool operator==(const PoolAllocator&) const = default;
};

template <class T>
using PoolVector = std::vector<T, PoolAllocator<T>>;

}  // namespace finegrad
