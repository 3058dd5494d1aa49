// Ops that pick or rearrange elements without copying them. None adds to the tape.
#pragma once

#include <functional>
#include <span>

#include "finegrad/tape/tensor.h"

namespace finegrad {

// The view of `x` with this layout, `delta` elements further on. It must lie within the elements of
// `x`, and keep its shift. Every other view is made by this.
Tensor make_view(const Tensor& x, Layout layout, int64_t delta);
Tensor restride(const Tensor& x, const Dims& sizes, const Dims& strides, int64_t delta = 0);

// `view` of `x`, as the anchor of those to come if its elements overlap.
Tensor anchored(const Tensor& x, Tensor view);
// For an `x` that has shadows, a view op is `shadowed`: `op` makes the view, and that of each
// shadow or else an undefined tensor. A plain `restride` loses them.
inline bool has_shadows(const Tensor& x) {
  return x.lineage().is_counted() && !x.lineage().shadows().empty();
}
Tensor shadowed(const Tensor& x, const std::function<Tensor(const Tensor&)>& op);

Tensor select(const Tensor& x, int64_t dim, int64_t index);
// `index` is one integer. A plan reads and checks it at each replay.
Tensor select(const Tensor& x, int64_t dim, const Tensor& index);
// Python's rules: negative bounds count from the end, and bounds past an end stop there.
Tensor slice(const Tensor& x, int64_t dim, int64_t start, int64_t stop, int64_t step = 1);
Tensor narrow(const Tensor& x, int64_t dim, int64_t start, int64_t length);
Tensor transpose(const Tensor& x, int64_t a, int64_t b);
Tensor permute(const Tensor& x, const Dims& order);
Tensor unsqueeze(const Tensor& x, int64_t dim);
Tensor squeeze(const Tensor& x, int64_t dim);
Tensor squeeze(const Tensor& x);
// A size of -1 keeps the one that is there.
Tensor expand(const Tensor& x, const Dims& shape);
Tensor diagonal(const Tensor& x, int64_t offset = 0, int64_t a = 0, int64_t b = 1);
// One size may be -1. `view` throws where `reshape` would copy.
Tensor view(const Tensor& x, const Dims& shape);
Tensor reshape(const Tensor& x, const Dims& shape);

std::vector<Tensor> unbind(const Tensor& x, int64_t dim = 0);
std::vector<Tensor> split(const Tensor& x, int64_t size, int64_t dim = 0);
std::vector<Tensor> split(const Tensor& x, std::span<const int64_t> sizes, int64_t dim = 0);

// The same memory, without history.
Tensor detach(const Tensor& x, Root::Kind kind = Root::Kind::Ordinary);

}  // namespace finegrad
