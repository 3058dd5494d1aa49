#include "finegrad/tensor/pool.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <memory>
#include <new>
#include <utility>

#include "finegrad/tensor/slabs.h"

namespace finegrad::pool {

constinit thread_local SmallCache small_cache = {};

namespace {

// A sanitizer only sees misuse of blocks that really go back to the system.
#if defined(__SANITIZE_ADDRESS__)
constexpr bool kCaching = false;
#elif defined(__has_feature)
constexpr bool kCaching = !__has_feature(address_sanitizer);
#else
constexpr bool kCaching = true;
#endif

constexpr int64_t kSmallRoom = int64_t{8} << 20;
constexpr size_t kRefillBytes = 16384;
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

// Blocks of no bytes have a list of their own in the cache, but the smallest size of a slab.
size_t small_class(size_t bytes) { return std::max<size_t>((bytes + kGrain - 1) / kGrain, 1); }

void empty_small_cache() {
  for (size_t kind = 0; kind <= kSmallLimit / kGrain; ++kind) {
    if (Block* list = std::exchange(small_cache.free[kind], nullptr))
      return_blocks(small_class(kind * kGrain), list);
  }
  small_cache.room = kSmallRoom;
}

struct ThreadCache;
constinit thread_local ThreadCache* own_cache = nullptr;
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
    empty_small_cache();
    small_cache.room = 0;
    own_cache = nullptr;
    thread_ended = true;
  }

  void empty() {
    for (Block*& list : free) {
      while (list != nullptr) std::free(std::exchange(list, list->next));
    }
    room = kLargeRoom;
  }
};

[[gnu::noinline]] ThreadCache* open_cache() {
  if (!kCaching || thread_ended) return nullptr;
  thread_local const std::unique_ptr<ThreadCache> owner(new (std::nothrow) ThreadCache);
  return own_cache = owner.get();
}

ThreadCache* thread_cache() { return own_cache != nullptr ? own_cache : open_cache(); }

void* allocate_small(size_t bytes, const ThreadCache* cache) {
  const size_t kind = small_class(bytes);
  if (!kCaching) return std::malloc(kind * kGrain);
  Block*& cached = small_cache.free[kind];
  if (cache == nullptr || cached != nullptr) return take_blocks(kind, 1);
  Block* block = take_blocks(kind, kRefillBytes / (kind * kGrain));
  if (block == nullptr) return nullptr;
  cached = block->next;
  for (const Block* spare = cached; spare != nullptr; spare = spare->next) {
    small_cache.room -= static_cast<int64_t>(kind * kGrain);
  }
  return block;
}

void* allocate_large(size_t bytes, ThreadCache* cache) {
  const SizeClass kind = large_class(bytes);
  if (Block* block = cache != nullptr ? cache->free[kind.index] : nullptr) {
    cache->free[kind.index] = block->next;
    __builtin_prefetch(block->next, 1);
    cache->room += static_cast<int64_t>(kind.bytes);
    return block;
  }
  const bool paged = kind.bytes >= kLargePage;
  void* block = nullptr;
  if (posix_memalign(&block, paged ? kLargePage : kLine, kind.bytes) != 0) return nullptr;
  if (paged) prefer_large_pages(block, kind.bytes);
  return block;
}

}  // namespace

void* allocate_slowly(size_t bytes) {
  if (bytes > size_t{1} << 62) throw std::bad_alloc();
  ThreadCache* cache = thread_cache();
  const auto attempt = [&] {
    return bytes <= kSmallLimit ? allocate_small(bytes, cache) : allocate_large(bytes, cache);
  };
  void* block = attempt();
  if (block == nullptr && cache != nullptr) {
    cache->empty();
    empty_small_cache();
    block = attempt();
  }
  if (block == nullptr) throw std::bad_alloc();
  return block;
}

void release_slowly(void* block, size_t bytes) noexcept {
  ThreadCache* cache = thread_cache();
  if (kCaching && bytes <= kSmallLimit) {
    static_cast<Block*>(block)->next = nullptr;
    return_blocks(small_class(bytes), static_cast<Block*>(block));
    if (cache != nullptr) empty_small_cache();
    return;
  }
  if (cache == nullptr || bytes > static_cast<size_t>(kLargeRoom) / 2) return std::free(block);
  const SizeClass kind = large_class(bytes);
  // A full cache holds sizes that are no longer in use.
  if (cache->room < static_cast<int64_t>(kind.bytes)) cache->empty();
  static_cast<Block*>(block)->next = cache->free[kind.index];
  cache->free[kind.index] = static_cast<Block*>(block);
  cache->room -= static_cast<int64_t>(kind.bytes);
}

}  // namespace finegrad::pool
