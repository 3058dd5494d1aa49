// Tells a log when libtorch's storages die, without keeping any alive.
//
// A stand-in for the CPU allocator hears of what is allocated while it is in place. Other storages
// (older ones, lent ones, a device's) are polled between ops, through weak references.
#pragma once

#include <c10/core/Storage.h>

#include <vector>

#include "finegrad/track/log.h"

namespace finegrad::libtorch {

// One at a time in a process.
class Frees {
 public:
  explicit Frees(track::Log& log);
  Frees(const Frees&) = delete;
  Frees& operator=(const Frees&) = delete;
  ~Frees();

  // What stands for a storage in the log.
  static const void* key_of(const c10::Storage& storage);
  // Call it once the log knows the key.
  void await(const c10::Storage& storage);
  void poll();

 private:
  track::Log& log_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> polled_;
};

}  // namespace finegrad::libtorch
