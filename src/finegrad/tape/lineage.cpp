#include "finegrad/tape/lineage.h"

#include <bit>
#include <new>

#include "finegrad/tensor/pool.h"

namespace finegrad {
namespace {

constexpr uint64_t kCounted = uint64_t{1} << 63;

}  // namespace

Lineage Lineage::child(uint32_t serial, std::vector<Shadow> shadows) const {
  auto* made = new (pool::allocate(sizeof(Descent))) Descent{1, serial, *this, std::move(shadows)};
  if (!made->shadows.empty() && made->shadows.back().anchor == nullptr) {
    made->shadows.back().anchor = made;
  }
  return Lineage(reinterpret_cast<uintptr_t>(made) | kCounted);
}

Descent& Lineage::descent() const {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the top bit marks a counted label
  return *reinterpret_cast<Descent*>(bits_ & ~kCounted);
}

int Lineage::last_shift() const {
  return (static_cast<int>(std::bit_width(bits_)) - 1) / kSerialBits * kSerialBits;
}

uint32_t Lineage::serial() const {
  return is_counted() ? descent().serial : static_cast<uint32_t>(bits_ >> last_shift());
}

Lineage Lineage::parent() const {
  return is_counted() ? descent().parent : Lineage(bits_ & ((uint64_t{1} << last_shift()) - 1));
}

std::span<const Shadow> Lineage::shadows() const {
  if (!is_counted()) return {};
  return descent().shadows;
}

const Shadow* Lineage::shadow_in(const Descent* anchor) const {
  for (const Shadow& shadow : shadows()) {
    if (shadow.anchor == anchor) return &shadow;
  }
  return nullptr;
}

void Lineage::hold() const { ++descent().refs; }

// A loop, since `rest = rest[1:]` makes a chain of any length.
void Lineage::drop() noexcept {
  while (is_counted() && --descent().refs == 0) {
    Descent* dead = &descent();
    bits_ = std::exchange(dead->parent.bits_, 0);
    dead->~Descent();
    pool::release(dead, sizeof(Descent));
  }
}

}  // namespace finegrad
