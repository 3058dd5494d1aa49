#include "finegrad/tensor/pool.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <new>

namespace finegrad::pool {

constinit thread_local SmallCache small_cache = {};

namespace {

// A sanitizer only sees misuse of blocks that really go back to the system.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kCaching = false;
#else
constexpr bool kCaching = true;
#endif

constexpr int64_t kSmallRoom = int64_t{64} << 20;
constexpr int64_t kLargeRoom = int64_t{512} << 20;
constexpr size_t kLine = 64;
constexpr int kStepsPerDoubling = 8;
constexpr int kLargeClasses = 64 * kStepsPerDoubling;

struct SizeClass {
  int index;
  size_t bytes;
};

SizeClass large_class(size_t bytes) {
  const int shift = static_cast<int>(std::bit_width(bytes - 1)) - 4;
  const size_t steps = ((bytes - 1) >> shift) + 1;  // 9 to 16
  return {shift * kStepsPerDoubling + static_cast<int>(steps) - 9, steps << shift};
}

void free_all(Block*& list) {
  while (Block* block = list) {
    list = block->next;
    std::free(block);
  }
}

constinit thread_local bool thread_ended = false;

// Holds the large blocks, opens the small cache, and empties both when its thread ends.
struct ThreadCache {
  Block* free[kLargeClasses] = {};
  int64_t room = kLargeRoom;

  ThreadCache() { small_cache.room = kSmallRoom; }
  ThreadCache(const ThreadCache&) = delete;
  ThreadCache& operator=(const ThreadCache&) = delete;
  ~ThreadCache() {
    empty();
    small_cache.room = 0;
    thread_ended = true;
  }

  void empty_large() {
    for (Block*& list : free) free_all(list);
    room = kLargeRoom;
  }
  void empty() {
    empty_large();
    for (Block*& list : small_cache.free) free_all(list);
    small_cache.room = kSmallRoom;
  }
};

ThreadCache* thread_cache() {
  if (!kCaching || thread_ended) return nullptr;
  thread_local ThreadCache cache;
  return &cache;
}

void* from_system(size_t bytes) {
  return bytes <= kSmallLimit ? std::malloc(bytes) : std::aligned_alloc(kLine, bytes);
}

}  // namespace

void* allocate_slowly(size_t bytes) {
  if (bytes > size_t{1} << 62) throw std::bad_alloc();
  ThreadCache* cache = thread_cache();
  if (bytes <= kSmallLimit) {
    bytes = std::max((bytes + kGrain - 1) / kGrain, size_t{1}) * kGrain;
  } else {
    const SizeClass kind = large_class(bytes);
    bytes = kind.bytes;
    if (Block* block = cache != nullptr ? cache->free[kind.index] : nullptr) {
      cache->free[kind.index] = block->next;
      cache->room += static_cast<int64_t>(bytes);
      return block;
    }
  }
  void* block = from_system(bytes);
  if (block == nullptr && cache != nullptr) {
    cache->empty();
    block = from_system(bytes);
  }
  if (block == nullptr) throw std::bad_alloc();
  return block;
}

void release_slowly(void* block, size_t bytes) noexcept {
  ThreadCache* cache = thread_cache();
  if (cache == nullptr || bytes <= kSmallLimit || bytes > static_cast<size_t>(kLargeRoom) / 2) {
    return std::free(block);
  }
  const SizeClass kind = large_class(bytes);
  // A full cache holds sizes that are no longer in use.
  if (cache->room < static_cast<int64_t>(kind.bytes)) cache->empty_large();
  static_cast<Block*>(block)->next = cache->free[kind.index];
  cache->free[kind.index] = static_cast<Block*>(block);
  cache->room -= static_cast<int64_t>(kind.bytes);
}

}  // namespace finegrad::pool
