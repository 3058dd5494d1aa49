// A map by the identity of Python objects, for searches that are made on every op.
#pragma once

#include <Python.h>

#include <cstdint>
#include <utility>
#include <vector>

namespace finegrad::python {

// Holds no reference to its keys.
template <class V>
class IdentityMap {
 public:
  // Null if there is none. It lasts until the next `add`.
  const V* find(const PyObject* key) const {
    const Slot& slot = slots_[position(key)];
    return slot.first == key ? &slot.second : nullptr;
  }

  // `key` is not in it yet.
  void add(const PyObject* key, V value) {
    if (++count_ * 2 > slots_.size()) {
      for (Slot& slot : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
        if (slot.first != nullptr) slots_[position(slot.first)] = std::move(slot);
      }
    }
    slots_[position(key)] = {key, std::move(value)};
  }

 private:
  using Slot = std::pair<const PyObject*, V>;

  // Of `key`, or of the empty slot where it belongs.
  size_t position(const PyObject* key) const {
    const size_t mask = slots_.size() - 1;
    size_t at = reinterpret_cast<uintptr_t>(key) * 0x9e3779b97f4a7c15U >> 40 & mask;
    while (slots_[at].first != key && slots_[at].first != nullptr) at = (at + 1) & mask;
    return at;
  }

  std::vector<Slot> slots_ = std::vector<Slot>(16);
  size_t count_ = 0;
};

}  // namespace finegrad::python
