#include "finegrad/tensor/slabs.h"

#include <pthread.h>
#include <sys/mman.h>

#include <mutex>
#include <new>

namespace finegrad::pool {
namespace {

// At the start of its page. It is in its class's list while it has a block to give.
struct alignas(64) Slab {
  Slab* next = nullptr;
  Slab** link = nullptr;
  Block* returned = nullptr;
  size_t untouched = sizeof(Slab);  // where the blocks that were never given out begin
  size_t given = 0;

  void enlist(Slab*& head) {
    next = head;
    link = &head;
    if (next != nullptr) next->link = &next;
    head = this;
  }
  void unlist() {
    *link = next;
    if (next != nullptr) next->link = link;
    link = nullptr;
  }
};

struct SizeClass {
  Slab* open = nullptr;
  size_t slabs = 0;
};

constinit std::mutex mutex;
constinit SizeClass classes[kSmallLimit / kGrain + 1] = {};

// A child must not inherit the lock from a thread that it does not have.
[[gnu::constructor]] void hold_lock_over_forks() {
  const auto unlock = [] { mutex.unlock(); };
  pthread_atfork([] { mutex.lock(); }, unlock, unlock);
}

bool add_slab(SizeClass& size_class) {
  void* mapped =
      mmap(nullptr, 2 * kLargePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return false;
  const size_t before = -reinterpret_cast<uintptr_t>(mapped) % kLargePage;
  std::byte* start = static_cast<std::byte*>(mapped) + before;
  if (before != 0) munmap(mapped, before);
  munmap(start + kLargePage, kLargePage - before);
  // A class's first slab may stay nearly empty, and small pages cost only what is touched.
  if (size_class.slabs++ != 0) prefer_large_pages(start, kLargePage);
  (new (start) Slab)->enlist(size_class.open);
  return true;
}

}  // namespace

void prefer_large_pages(void* start, size_t bytes) { madvise(start, bytes, MADV_HUGEPAGE); }

Block* take_blocks(size_t kind, size_t count) {
  const std::lock_guard lock(mutex);
  SizeClass& size_class = classes[kind];
  if (size_class.open == nullptr && !add_slab(size_class)) return nullptr;
  Slab& slab = *size_class.open;
  const size_t bytes = kind * kGrain;
  const auto has_more = [&] {
    return slab.returned != nullptr || slab.untouched + bytes <= kLargePage;
  };
  Block* list = nullptr;
  Block** end = &list;
  for (; count > 0 && has_more(); --count, ++slab.given) {
    if (slab.returned != nullptr) {
      *end = slab.returned;
      slab.returned = slab.returned->next;
    } else {
      *end = reinterpret_cast<Block*>(reinterpret_cast<std::byte*>(&slab) + slab.untouched);
      slab.untouched += bytes;
    }
    end = &(*end)->next;
  }
  *end = nullptr;
  if (!has_more()) slab.unlist();
  return list;
}

void return_blocks(size_t kind, Block* list) noexcept {
  const std::lock_guard lock(mutex);
  SizeClass& size_class = classes[kind];
  while (Block* block = list) {
    list = block->next;
    const size_t within = reinterpret_cast<uintptr_t>(block) % kLargePage;
    Slab& slab = *reinterpret_cast<Slab*>(reinterpret_cast<std::byte*>(block) - within);
    block->next = slab.returned;
    slab.returned = block;
    if (slab.link == nullptr) slab.enlist(size_class.open);
    if (--slab.given != 0) continue;
    slab.unlist();
    --size_class.slabs;
    munmap(&slab, kLargePage);
  }
}

}  // namespace finegrad::pool
