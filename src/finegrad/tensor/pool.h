// Memory in size classes, cached per thread so that a small op never reaches malloc and a large one
// never faults its pages in again. A block may be freed on any thread.
#pragma once

#include <cstddef>
#include <cstdint>

namespace finegrad::pool {

inline constexpr size_t kGrain = 32;
inline constexpr size_t kSmallLimit = 1024;

struct Block {
  Block* next;
};

struct SmallCache {
  Block* free[kSmallLimit / kGrain + 1];
  int64_t room;  // bytes that may still be cached
};
extern constinit thread_local SmallCache small_cache;

void* allocate_slowly(size_t bytes);
void release_slowly(void* block, size_t bytes) noexcept;

// Blocks past kSmallLimit are aligned to a cache line. Throws std::bad_alloc.
inline void* allocate(size_t bytes) {
  SmallCache& cache = small_cache;
  if (bytes <= kSmallLimit) {
    const size_t kind = (bytes + kGrain - 1) / kGrain;
    if (Block* block = cache.free[kind]) {
      cache.free[kind] = block->next;
      __builtin_prefetch(block->next, 1);
      cache.room += static_cast<int64_t>(kind * kGrain);
      return block;
    }
  }
  return allocate_slowly(bytes);
}

inline void release(void* block, size_t bytes) noexcept {
  SmallCache& cache = small_cache;
  if (bytes > kSmallLimit || cache.room <= 0) return release_slowly(block, bytes);
  const size_t kind = (bytes + kGrain - 1) / kGrain;
  static_cast<Block*>(block)->next = cache.free[kind];
  cache.free[kind] = static_cast<Block*>(block);
  cache.room -= static_cast<int64_t>(kind * kGrain);
}

// An owned block of scratch memory.
class Buffer {
 public:
  explicit Buffer(size_t bytes) : bytes_(bytes), data_(static_cast<std::byte*>(allocate(bytes))) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { release(data_, bytes_); }

  std::byte* data() const { return data_; }

 private:
  size_t bytes_;
  std::byte* data_;
};

}  // namespace finegrad::pool
