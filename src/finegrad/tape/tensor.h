// The tensor: a strided view of a root. Copies of it are handles to the same elements.
//
// A tensor, its views and whatever was computed from it belong to one thread at a time.
#pragma once

#include <iosfwd>
#include <optional>
#include <vector>

#include "finegrad/tape/modes.h"
#include "finegrad/tape/node.h"

namespace finegrad {

class Index;
class Selection;

class Tensor {
 public:
  // Undefined: stands for a missing tensor or gradient. An op that is given one throws.
  Tensor() = default;
  Tensor(Ref<Root> root, Layout layout, int64_t offset = 0, Lineage lineage = {})
      : root_(std::move(root)),
        layout_(std::move(layout)),
        offset_(offset),
        lineage_(std::move(lineage)) {}
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  ~Tensor() = default;

  // `a = b` makes `a` a handle to `b`; `a[i] = b` writes b's values into `a`.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;
  // NOLINTBEGIN(misc-unconventional-assign-operator): a temporary view has nothing to return
  void operator=(const Tensor& values) &&;
  void operator=(Scalar value) &&;
  // NOLINTEND(misc-unconventional-assign-operator)

  bool defined() const { return static_cast<bool>(root_); }
  DType dtype() const { return storage().dtype; }
  int rank() const { return layout_->rank(); }
  int64_t numel() const { return layout_->numel; }
  const Dims& shape() const { return layout_->sizes; }
  const Dims& strides() const { return layout_->strides; }
  int64_t size(int64_t dim) const;
  bool requires_grad() const { return static_cast<bool>(root().node); }

  Tensor operator[](int64_t index) const;
  Selection operator[](const Tensor& index) const;
  Selection operator[](std::initializer_list<Index> indices) const;

  // These read values, so a replay checks that they come out the same.
  template <Element T>
  T item() const {
    return scalar().as<T>();
  }
  Scalar scalar() const;
  // `T` is an `Element`. Compilers disagree on the linker's name for a constrained template.
  template <class T>
  std::vector<T> values() const;
  explicit operator bool() const;

  // Makes this handle a leaf whose gradient `backward` keeps, or stops that.
  Tensor& set_requires_grad(bool wanted = true) &;
  Tensor set_requires_grad(bool wanted = true) && { return set_requires_grad(wanted); }
  // Adds the gradient of this one-element tensor to that of each leaf.
  void backward() const;
  // A leaf's gradient; undefined until one has reached it.
  Tensor grad() const;
  void clear_grad() const;

  // For finegrad's own layers and its bindings.
  Root& root() const {
    if (!root_) [[unlikely]]
      fail_undefined();
    return *root_;
  }
  Storage& storage() const { return *root().storage; }
  const Layout& layout() const { return layout_; }
  int64_t offset() const { return offset_; }
  const Lineage& lineage() const { return lineage_; }
  View view() const { return {&storage(), layout_.get(), offset_}; }
  Edge edge() const { return {root().node, layout_, offset_ + root_->origin, lineage_}; }

 private:
  [[noreturn, gnu::cold]] static void fail_undefined();

  Ref<Root> root_;
  Layout layout_;
  int64_t offset_ = 0;
  Lineage lineage_;
};

std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace finegrad
