#include "finegrad/region/window.h"

#include <algorithm>
#include <vector>

namespace finegrad::region {

Window::Window(const void* owner, const Layout& layout, int64_t offset)
    : owner_(owner), layout_(layout), offset_(offset), dense_(Layout::dense_like(layout)) {
  for (int dim = 0; dim < layout->rank(); ++dim) {
    if (layout->sizes[dim] <= 1) continue;
    const auto is_outer = [&](int64_t other) {
      return layout->strides[other] > layout->strides[dim];
    };
    order_.insert(static_cast<int>(std::count_if(order_.begin(), order_.end(), is_outer)), dim);
  }
}

int64_t Window::dense_position(int64_t offset) const {
  int64_t rest = offset - offset_;
  if (rest < 0 || layout_->numel == 0) return -1;
  int64_t position = 0;
  for (const int64_t dim : order_) {
    const int64_t index = rest / layout_->strides[dim];
    if (index >= layout_->sizes[dim]) return -1;
    rest -= index * layout_->strides[dim];
    position += index * dense_->strides[dim];
  }
  return rest == 0 ? position : -1;
}

bool Window::meets(const Window& other) const {
  if (owner_ != other.owner_ || offset_ + layout_->extent <= other.offset_ ||
      other.offset_ + other.layout_->extent <= offset_) {
    return false;
  }
  bool met = false;
  for_each_offset(layout_->sizes, layout_->strides, offset_,
                  [&](int64_t at) { met = met || other.dense_position(at) >= 0; });
  return met;
}

std::optional<Placement> Window::place(const void* owner, const Layout& layout, int64_t offset,
                                       bool shifted) const {
  if (owner != owner_) return std::nullopt;
  if (layout->numel == 0) return Placement{layout, 0};
  const int64_t start = dense_position(offset);
  if (start < 0) return std::nullopt;
  if (layout_->dense) {
    return start + layout->extent <= dense_->numel ? std::optional(Placement{layout, start})
                                                   : std::nullopt;
  }
  if (shifted) return std::nullopt;

  Dims strides = layout->strides;
  for (int dim = 0; dim < layout->rank(); ++dim) {
    strides[dim] = layout->sizes[dim] > 1 ? dense_position(offset + strides[dim]) - start : 0;
    if (strides[dim] < 0) return std::nullopt;
  }
  std::vector<int64_t> positions;
  for_each_offset(layout->sizes, strides, start, [&](int64_t at) { positions.push_back(at); });
  const int64_t* next = positions.data();
  bool agrees = true;
  for_each_offset(layout->sizes, layout->strides, offset,
                  [&](int64_t at) { agrees = dense_position(at) == *next++ && agrees; });
  return agrees ? std::optional(Placement{Layout(layout->sizes, strides), start}) : std::nullopt;
}

}  // namespace finegrad::region
