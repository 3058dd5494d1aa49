#include "finegrad/tensor/layout.h"

#include <memory>

#include "finegrad/tensor/error.h"

namespace finegrad {
namespace {

// Slots fill once and are never freed, so readers need no lock and memory is bounded. A layout
// whose slots are taken by others is counted instead.
constexpr size_t kSlots = size_t{1} << 14;
constexpr size_t kProbes = 4;
constinit std::atomic<const LayoutData*> interned[kSlots] = {};

// Dimensions from the smallest stride to the largest; of equals, the later first.
Dims inner_to_outer(const Dims& strides) {
  Dims order;
  for (int dim = strides.size() - 1; dim >= 0; --dim) {
    int at = order.size();
    while (at > 0 && strides[order[at - 1]] > strides[dim]) --at;
    order.insert(at, dim);
  }
  return order;
}

bool is_contiguous(const Dims& sizes, const Dims& strides) {
  int64_t expected = 1;
  for (int dim = sizes.size() - 1; dim >= 0; --dim) {
    if (sizes[dim] != 1 && strides[dim] != expected) return false;
    expected *= sizes[dim];
  }
  return true;
}

// Whether each dimension steps over all that the later ones cover, as in a slice of a contiguous
// tensor.
bool is_row_major(const LayoutData& layout) {
  int64_t covered = 1;
  for (int dim = layout.rank() - 1; dim >= 0; --dim) {
    if (layout.strides[dim] < covered) return false;
    covered += (layout.sizes[dim] - 1) * layout.strides[dim];
  }
  return true;
}

// Contiguous vectors and matrices that were met before, found without working out their strides.
constinit std::atomic<const LayoutData*> recent_contiguous[2][256] = {};

std::unique_ptr<LayoutData> describe(const Dims& sizes, const Dims& strides, uint64_t hash) {
  auto data = std::make_unique<LayoutData>();
  data->sizes = sizes;
  data->strides = strides;
  data->hash = hash;
  for (int dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] < 0) fail("a tensor cannot have the negative size in ", sizes);
    int64_t reach = 0;
    if (__builtin_mul_overflow(data->numel, sizes[dim], &data->numel) ||
        __builtin_mul_overflow(sizes[dim] - 1, strides[dim], &reach) ||
        __builtin_add_overflow(data->extent, reach, &data->extent)) {
      fail("a tensor of shape ", sizes, " has too many elements");
    }
  }
  if (data->numel == 0) data->extent = 0;
  data->contiguous = data->numel == 0 || is_contiguous(sizes, strides);
  data->plain = data->contiguous;
  data->dense = data->contiguous;  // may_overlap reads it
  data->dense = data->extent == data->numel && !data->may_overlap();
  return data;
}

}  // namespace

constinit const LayoutData Layout::scalar_ = {};

bool LayoutData::may_overlap() const {
  if (dense || is_row_major(*this)) return false;
  int64_t covered = 1;
  for (const int64_t dim : inner_to_outer(strides)) {
    if (sizes[dim] == 1) continue;
    if (strides[dim] < covered) return true;
    covered += (sizes[dim] - 1) * strides[dim];
  }
  return false;
}

Layout::Layout(const Dims& sizes, const Dims& strides, const Shift& shift) : Layout() {
  if (sizes.empty() && !shift.amount) return;
  uint64_t hash = 0;
  for (int dim = 0; dim < sizes.size(); ++dim) {
    hash = hash_mix(
        hash + 1, static_cast<uint64_t>(sizes[dim]) ^ (static_cast<uint64_t>(strides[dim]) << 32));
  }
  for (size_t probe = 0; probe < kProbes && !shift.amount; ++probe) {
    std::atomic<const LayoutData*>& slot = interned[(hash + probe) % kSlots];
    const LayoutData* found = slot.load(std::memory_order_acquire);
    if (found == nullptr) {
      std::unique_ptr<LayoutData> made = describe(sizes, strides, hash);
      if (slot.compare_exchange_strong(found, made.get())) found = made.release();
    }
    if (found->hash == hash && found->sizes == sizes && found->strides == strides) {
      bits_ = reinterpret_cast<uintptr_t>(found);
      return;
    }
  }
  std::unique_ptr<LayoutData> data = describe(sizes, strides, hash);
  data->shift = shift;
  data->plain = data->contiguous && !shift.amount;
  data->refs = 1;
  bits_ = reinterpret_cast<uintptr_t>(data.release()) | kCounted;
}

Layout Layout::contiguous(const Dims& sizes) {
  if (sizes.empty()) return {};
  std::atomic<const LayoutData*>* recent = nullptr;
  if (sizes.size() <= 2) {
    recent =
        &recent_contiguous[sizes.size() - 1]
                          [hash_mix(static_cast<uint64_t>(sizes[0]) << 20, sizes.back()) >> 56];
    const LayoutData* found = recent->load(std::memory_order_acquire);
    if (found != nullptr && found->sizes[0] == sizes[0] && found->sizes.back() == sizes.back()) {
      return Layout(reinterpret_cast<uintptr_t>(found));
    }
  }
  Dims strides = sizes;
  uint64_t stride = 1;  // unsigned: the constructor reports an overflow
  for (int dim = sizes.size() - 1; dim >= 0; --dim) {
    strides[dim] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(std::max<int64_t>(sizes[dim], 1));
  }
  Layout layout(sizes, strides);
  if (recent != nullptr && !layout.counted())
    recent->store(layout.get(), std::memory_order_release);
  return layout;
}

Layout Layout::dense_like(const Layout& model) {
  if (model->dense && !model->shift.amount) return model;
  if (is_row_major(*model) || model->may_overlap()) return contiguous(model->sizes);
  Dims strides = model->strides;
  int64_t stride = 1;
  for (const int64_t dim : inner_to_outer(model->strides)) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(model->sizes[dim], 1);
  }
  return {model->sizes, strides};
}

Layout Layout::broadcast(const Dims& sizes) const {
  const LayoutData& from = **this;
  if (from.sizes == sizes) return *this;
  Dims strides = Dims::filled(sizes.size(), 0);
  const int lead = sizes.size() - from.rank();
  for (int dim = 0; dim < from.rank(); ++dim) {
    if (from.sizes[dim] == sizes[lead + dim]) strides[lead + dim] = from.strides[dim];
  }
  return {sizes, strides, from.shift};
}

bool Layout::equals(const Layout& other) const {
  return get()->sizes == other->sizes && get()->strides == other->strides &&
         get()->shift.amount == other->shift.amount;
}

Layout Layout::make_without(int dim) const {
  Dims sizes = get()->sizes;
  Dims strides = get()->strides;
  sizes.erase(dim);
  strides.erase(dim);
  Layout rest(sizes, strides, get()->shift);
  if (dim == 0 && !rest.counted()) get()->row.store(rest.get(), std::memory_order_release);
  return rest;
}

void Layout::drop() noexcept {
  if (get()->refs.fetch_sub(1, std::memory_order_acq_rel) == 1) delete get();
}

}  // namespace finegrad
