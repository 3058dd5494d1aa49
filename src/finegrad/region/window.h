// The elements that an input covers in a larger buffer, and where they lie in a dense copy of it.
#pragma once

#include <optional>

#include "finegrad/tensor/layout.h"

namespace finegrad::region {

struct Placement {
  Layout layout;
  int64_t offset = 0;
};

class Window {
 public:
  // No two positions of `layout` are the same element. `owner` tells buffers apart.
  Window(const void* owner, const Layout& layout, int64_t offset);

  const Layout& dense() const { return dense_; }
  bool meets(const Window& other) const;

  // A view of `owner` as a view of the dense copy. Nothing if it is no part of this window, or if
  // strides cannot express it there. `shifted` says that a run-time index will move it.
  std::optional<Placement> place(const void* owner, const Layout& layout, int64_t offset,
                                 bool shifted) const;

 private:
  // -1 outside the window.
  int64_t dense_position(int64_t offset) const;

  const void* owner_;
  Layout layout_;
  int64_t offset_;
  Layout dense_;
  Dims order_;  // the dimensions with several elements, the outermost first
};

}  // namespace finegrad::region
