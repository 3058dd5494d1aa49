// A flat hash set of ids whose keys are kept elsewhere: how the planner interns things.
#pragma once

#include <vector>

#include "finegrad/trace/trace.h"

namespace finegrad {

class IdTable {
 public:
  // The id already here with this hash for which `matches(id)`; otherwise adds and returns `fresh`.
  template <class Matches>
  Id intern(uint64_t hash, Id fresh, Matches&& matches) {
    if (2 * count_ >= slots_.size()) grow();
    const auto tag = static_cast<uint32_t>(hash ^ (hash >> 32));
    for (size_t at = tag;; ++at) {
      Slot& slot = slots_[at & (slots_.size() - 1)];
      if (slot.id == kNoId) {
        slot = {tag, fresh};
        ++count_;
        return fresh;
      }
      if (slot.tag == tag && matches(slot.id)) return slot.id;
    }
  }

  // The position of `key` in `keys`, to which it is appended if it is new.
  template <class Key>
  Id intern_in(std::vector<Key>& keys, uint64_t hash, const Key& key) {
    const auto fresh = static_cast<Id>(keys.size());
    const Id id = intern(hash, fresh, [&](Id other) { return keys[other] == key; });
    if (id == fresh) keys.push_back(key);
    return id;
  }

 private:
  struct Slot {
    uint32_t tag = 0;
    Id id = kNoId;
  };

  void grow() {
    std::vector<Slot> larger(slots_.empty() ? 64 : 2 * slots_.size());
    for (const Slot& slot : slots_) {
      if (slot.id == kNoId) continue;
      size_t at = slot.tag;
      while (larger[at & (larger.size() - 1)].id != kNoId) ++at;
      larger[at & (larger.size() - 1)] = slot;
    }
    slots_ = std::move(larger);
  }

  std::vector<Slot> slots_;
  size_t count_ = 0;
};

template <class... Parts>
uint64_t hash_of(Parts... parts) {
  uint64_t hash = 1;
  ((hash = hash_mix(hash, static_cast<uint64_t>(parts))), ...);
  return hash;
}

}  // namespace finegrad
