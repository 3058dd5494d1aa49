// Elements of a storage picked by a layout. A view owns nothing and knows no gradient.
#pragma once

#include "finegrad/tensor/layout.h"
#include "finegrad/tensor/storage.h"

namespace finegrad {

// Raw strided memory: what kernels work on.
struct Array {
  std::byte* data;
  const LayoutData* layout;
  DType dtype;

  std::byte* end() const { return data + layout->extent * size_of(dtype); }
  // Whether the spans from their first to their last elements meet.
  bool overlaps(const Array& other) const { return data < other.end() && other.data < end(); }
};

struct View {
  Storage* storage = nullptr;
  const LayoutData* layout = nullptr;
  int64_t offset = 0;

  DType dtype() const { return storage->dtype; }
  std::byte* data() const { return storage->at(offset); }
  Array array() const { return {data(), layout, storage->dtype}; }
};

}  // namespace finegrad
