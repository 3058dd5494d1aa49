// Which chain of view ops led from a root to a tensor. It tells a view's own gradient from what
// reaches the same elements through other views.
//
// A storage numbers its views. Up to three such serials fit in the label itself, so most views cost
// no allocation; any other chain ends in a counted `Descent`.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "finegrad/tensor/layout.h"

namespace finegrad {

struct Descent;

// Where a view's elements lie in those of an ancestor that has overlapping ones (its anchor), were
// that contiguous. In memory they cannot be told apart.
struct Shadow {
  const Descent* anchor;
  Layout layout;
  int64_t offset;
};

class Lineage {
 public:
  static constexpr int kSerialBits = 21;
  // No label of this serial or a later one fits inline. Views without history share it.
  static constexpr uint32_t kAnonymous = (1U << kSerialBits) - 1;

  // That of a root's own tensor.
  Lineage() = default;
  Lineage(const Lineage& other) : bits_(other.bits_) {
    if (is_counted()) [[unlikely]]
      hold();
  }
  Lineage(Lineage&& other) noexcept : bits_(std::exchange(other.bits_, 0)) {}
  Lineage& operator=(Lineage other) noexcept {
    std::swap(bits_, other.bits_);
    return *this;
  }
  ~Lineage() {
    if (is_counted()) [[unlikely]]
      drop();
  }

  // Of a view that has no history when it is made. A write may give it one, as a view of the root.
  static Lineage first(uint32_t serial) {
    return Lineage(serial < kAnonymous ? serial : kAnonymous);
  }
  Lineage child(uint32_t serial) const {
    if (bits_ >> (2 * kSerialBits) != 0 || serial >= kAnonymous) return child(serial, {});
    const int used = bits_ == 0 ? 0 : bits_ >> kSerialBits == 0 ? kSerialBits : 2 * kSerialBits;
    return Lineage(bits_ | uint64_t{serial} << used);
  }
  // A shadow without an anchor makes the child one.
  Lineage child(uint32_t serial, std::vector<Shadow> shadows) const;

  // Whether it is a view's.
  explicit operator bool() const { return bits_ != 0; }
  bool operator==(const Lineage& other) const = default;
  bool is_counted() const { return static_cast<int64_t>(bits_) < 0; }
  bool is_anonymous() const { return bits_ == kAnonymous; }
  // The same for equal labels, while one of them lives.
  uint64_t key() const { return bits_; }

  // A later view has a larger one; 0 for a root's own tensor.
  uint32_t serial() const;
  Lineage parent() const;
  // One for each anchor, the nearest last, unless an op on the way could not keep it.
  std::span<const Shadow> shadows() const;
  // Null if it has none for that anchor.
  const Shadow* shadow_in(const Descent* anchor) const;

 private:
  explicit Lineage(uint64_t bits) : bits_(bits) {}
  Descent& descent() const;
  int last_shift() const;
  void hold() const;
  void drop() noexcept;

  uint64_t bits_ = 0;
};

struct Descent {
  uint32_t refs;
  uint32_t serial;
  Lineage parent;
  std::vector<Shadow> shadows;

  // Of an anchor.
  const Layout& dense_layout() const { return shadows.back().layout; }
};

}  // namespace finegrad
