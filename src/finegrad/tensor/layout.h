// Sizes and strides. Layouts are immutable and mostly interned, so copying one is free and two
// equal ones are nearly always the same pointer.
#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

#include "finegrad/tensor/dims.h"
#include "finegrad/tensor/storage.h"

namespace finegrad {

// The part of a view's offset that a tensor chose, as in `x[i]`. Only views made while tracing
// have one: it tells the plan to read that part at each replay.
struct Shift {
  Ref<Storage> amount;  // one int64, already included in the view's offset

  int64_t value() const { return amount ? *reinterpret_cast<const int64_t*>(amount->data) : 0; }
};

struct LayoutData {
  int64_t numel = 1;
  int64_t extent = 1;      // elements from the first to just past the last
  bool contiguous = true;  // row-major without gaps
  bool dense = true;       // some permutation of it is contiguous
  bool plain = true;       // contiguous, and no shift
  Dims sizes;
  Dims strides;  // in elements, never negative
  Shift shift;
  uint64_t hash = 0;                                     // of sizes and strides
  mutable std::atomic<const LayoutData*> row = nullptr;  // this without dimension 0, if interned
  mutable std::atomic<uint32_t> refs = 0;                // unless interned

  int rank() const { return sizes.size(); }
  // Whether it is every element of a run of `size`, once.
  bool covers(int64_t size) const { return dense && numel == size && !shift.amount; }
  // Whether two of its positions may be the same element.
  bool may_overlap() const;
};

class Layout {
 public:
  // A scalar's.
  Layout() : bits_(reinterpret_cast<uintptr_t>(&scalar_)) {}
  // Throws on a negative size, or one whose product overflows.
  Layout(const Dims& sizes, const Dims& strides, const Shift& shift = {});
  static Layout contiguous(const Dims& sizes);
  // Without gaps, its dimensions in the same order in memory as those of `model`.
  static Layout dense_like(const Layout& model);

  Layout(const Layout& other) : bits_(other.bits_) {
    if (counted()) [[unlikely]]
      get()->refs.fetch_add(1, std::memory_order_relaxed);
  }
  Layout(Layout&& other) noexcept : Layout() { std::swap(bits_, other.bits_); }
  Layout& operator=(Layout other) noexcept {
    std::swap(bits_, other.bits_);
    return *this;
  }
  ~Layout() {
    if (counted()) [[unlikely]]
      drop();
  }

  // NOLINTNEXTLINE(performance-no-int-to-ptr): the low bit marks a counted layout
  const LayoutData* get() const { return reinterpret_cast<const LayoutData*>(bits_ & ~kCounted); }
  const LayoutData* operator->() const { return get(); }
  const LayoutData& operator*() const { return *get(); }

  // The same sizes, strides and shift.
  bool operator==(const Layout& other) const {
    return bits_ == other.bits_ || (((bits_ | other.bits_) & kCounted) != 0 && equals(other));
  }

  Layout without(int dim) const {
    const LayoutData* row = dim == 0 ? get()->row.load(std::memory_order_acquire) : nullptr;
    return row != nullptr ? Layout(reinterpret_cast<uintptr_t>(row)) : make_without(dim);
  }
  // Stretched to `sizes` with strides of 0. The caller has checked that it can be.
  Layout broadcast(const Dims& sizes) const;

 private:
  static constexpr uintptr_t kCounted = 1;
  static const LayoutData scalar_;

  explicit Layout(uintptr_t bits) : bits_(bits) {}
  bool counted() const { return (bits_ & kCounted) != 0; }
  bool equals(const Layout& other) const;
  Layout make_without(int dim) const;
  void drop() noexcept;

  uintptr_t bits_;
};

inline uint64_t hash_mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15U;
  return hash ^ (hash >> 29);
}

// Calls `f(offset)` for each position of a strided shape, in row-major order.
template <class F>
void for_each_offset(const Dims& sizes, const Dims& strides, int64_t offset, F&& f, int dim = 0) {
  if (dim + 1 < sizes.size()) {
    for (int64_t i = 0; i < sizes[dim]; ++i) {
      for_each_offset(sizes, strides, offset + i * strides[dim], f, dim + 1);
    }
  } else if (sizes.empty()) {
    f(offset);
  } else {
    const int64_t count = sizes[dim];
    const int64_t stride = strides[dim];
    for (int64_t i = 0; i < count; ++i) f(offset + i * stride);
  }
}

}  // namespace finegrad
