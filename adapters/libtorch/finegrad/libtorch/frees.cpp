#include "finegrad/libtorch/frees.h"

#include <c10/core/CPUAllocator.h>

#include <mutex>

namespace finegrad::libtorch {
namespace {

constinit std::mutex listening;
constinit std::atomic<track::Log*> listener = nullptr;  // changes under `listening`

void release(void* data) {
  if (listener != nullptr) {
    const std::lock_guard lock(listening);
    if (track::Log* log = listener) log->free(data);
  }
  c10::GetDefaultCPUAllocator()->raw_deallocate(data);
}

// Its blocks are the default allocator's, so either of them can free those of the other.
struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    return {data, data, release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

// Storages point to it for as long as they live.
Allocator* stand_in() {
  static auto* const allocator = new Allocator;
  return allocator;
}

bool is_heard(const c10::Storage& storage) { return storage.data_ptr().get_deleter() == release; }

}  // namespace

Frees::Frees(track::Log& log) : log_(log) {
  const std::lock_guard lock(listening);
  listener = &log;
  if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) c10::SetCPUAllocator(stand_in());
}

Frees::~Frees() {
  poll();
  const std::lock_guard lock(listening);
  listener = nullptr;
  if (c10::GetCPUAllocator() == stand_in()) c10::SetCPUAllocator(c10::GetDefaultCPUAllocator());
}

// A weak reference keeps another storage from getting the address of a dead one.
const void* Frees::key_of(const c10::Storage& storage) {
  return is_heard(storage) ? storage.data_ptr().get() : storage.unsafeGetStorageImpl();
}

void Frees::await(const c10::Storage& storage) {
  if (!is_heard(storage)) polled_.push_back(storage.getWeakStorageImpl());
}

void Frees::poll() {
  std::erase_if(polled_, [&](const auto& storage) {
    if (!storage.expired()) return false;
    log_.free(storage._unsafe_get_target());
    return true;
  });
}

}  // namespace finegrad::libtorch
