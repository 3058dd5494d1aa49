#include "finegrad/ops/rearrange.h"

#include "finegrad/ops/compose.h"

namespace finegrad {
namespace {

// Merges the dimension before `dim + 1` with `count` copies of `x` that are stacked at `at`.
Tensor stack_copies(const Tensor& x, int dim, int at, int64_t count) {
  Dims shape = x.shape();
  shape.insert(at, count);
  return flatten(expand(unsqueeze(x, at), shape), dim, dim + 1);
}

// A result that must not share memory with `source`, though it may so far.
Tensor unshared(const Tensor& result, const Tensor& source) {
  return &result.storage() == &source.storage() ? contiguous_copy(result) : contiguous(result);
}

Tensor triangle(std::string_view op, Op keeps, const Tensor& x, int64_t offset) {
  expect(x.rank() >= 2, op, "matrices", "shape ", x.shape());
  const Tensor diagonals = arange(x.size(-1)) - unsqueeze(arange(x.size(-2)), 1);
  return contiguous(where(apply(keeps, diagonals, offset), x, false));
}

}  // namespace

Tensor flatten(const Tensor& x, int64_t first, int64_t last) {
  const int from = wrap_dim("flatten", first, x.rank());
  const int to = wrap_dim("flatten", last, x.rank());
  expect(from <= to, "flatten", "the first dimension before the last", first, " and ", last);
  if (x.rank() == 0) return unsqueeze(x, 0);
  if (from == to) return x;
  Dims shape = x.shape();
  shape[from] =
      Layout::contiguous(std::span<const int64_t>(shape.begin() + from, shape.begin() + to + 1))
          ->numel;
  for (int dim = to; dim > from; --dim) shape.erase(dim);
  return reshape(x, shape);
}

Tensor unflatten(const Tensor& x, int64_t dim, const Dims& sizes) {
  const int at = wrap_dim("unflatten", dim, x.rank());
  expect(x.rank() > 0 && x.numel() > 0 && !sizes.empty(), "unflatten", "elements and sizes",
         x.shape(), " and ", sizes);
  Dims shape = x.shape();
  shape.erase(at);
  for (int i = 0; i < sizes.size(); ++i) shape.insert(at + i, sizes[i]);
  return view(x, shape);
}

Tensor movedim(const Tensor& x, int64_t from, int64_t to) {
  const int source = wrap_dim("movedim", from, x.rank());
  const int destination = wrap_dim("movedim", to, x.rank());
  Dims order;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (dim != source) order.push_back(dim);
  }
  if (x.rank() > 0) order.insert(destination, source);
  return permute(x, order);
}

Tensor squeeze_dims(const Tensor& x, const Dims& dims) {
  if (has_shadows(x)) return shadowed(x, [&](const Tensor& t) { return squeeze_dims(t, dims); });
  bool named[kMaxRank] = {};
  for (const int64_t dim : dims) {
    expect(!std::exchange(named[wrap_dim("squeeze", dim, x.rank())], true), "squeeze",
           "distinct dimensions", dims);
  }
  Dims sizes = x.shape();
  Dims strides = x.strides();
  for (int dim = x.rank() - 1; dim >= 0; --dim) {
    if (!named[dim] || sizes[dim] != 1) continue;
    sizes.erase(dim);
    strides.erase(dim);
  }
  return restride(x, sizes, strides);
}

Tensor unfold(const Tensor& x, int64_t dim, int64_t size, int64_t step) {
  if (has_shadows(x))
    return shadowed(x, [&](const Tensor& t) { return unfold(t, dim, size, step); });
  const int64_t length = extent("unfold", x, dim);
  expect(x.rank() > 0 && size >= 0 && size <= length && step > 0, "unfold",
         "a window within the dimension and a positive step", size, " and ", step);
  const int at = wrap_dim("unfold", dim, x.rank());
  Dims sizes = x.shape();
  Dims strides = x.strides();
  sizes.push_back(size);
  strides.push_back(strides[at]);
  sizes[at] = (length - size) / step + 1;
  strides[at] *= std::min(step, length + 1);
  return anchored(x, restride(x, sizes, strides));
}

std::vector<Tensor> chunk(const Tensor& x, int64_t count, int64_t dim) {
  const int64_t length = extent("chunk", x, dim);
  expect(count > 0 && x.rank() > 0, "chunk", "a dimension and a positive count", count);
  if (length == 0) return split(x, std::vector<int64_t>(count), dim);
  return split(x, (length - 1) / count + 1, dim);
}

std::vector<Tensor> broadcast_tensors(std::span<const Tensor> tensors) {
  Dims shape;
  for (const Tensor& x : tensors) shape = broadcast_shapes("broadcast_tensors", shape, x.shape());
  std::vector<Tensor> results;
  for (const Tensor& x : tensors) results.push_back(x.shape() == shape ? x : expand(x, shape));
  return results;
}

std::vector<Tensor> meshgrid(std::span<const Tensor> vectors) {
  expect(!vectors.empty(), "meshgrid", "vectors", "none");
  Dims shape;
  for (const Tensor& x : vectors) {
    expect_rank("meshgrid", x, 1);
    expect_same_dtype("meshgrid", vectors[0], x);
    shape.push_back(x.numel());
  }
  std::vector<Tensor> grids;
  for (const Tensor& x : vectors) {
    Dims strides = Dims::filled(shape.size(), 0);
    strides[std::ssize(grids)] = x.strides()[0];
    grids.push_back(anchored(x, restride(x, shape, strides)));
  }
  return grids;
}

Tensor diff(const Tensor& x, int64_t dim) {
  return slice(x, dim, 1, extent("diff", x, dim)) - slice(x, dim, 0, -1);
}

Tensor repeat(const Tensor& x, const Dims& counts) {
  expect(counts.size() >= x.rank(), "repeat", "a count for each dimension", counts);
  Tensor result = x;
  while (result.rank() < counts.size()) result = unsqueeze(result, 0);
  for (int dim = counts.size() - 1; dim >= 0; --dim) {
    expect(counts[dim] >= 0, "repeat", "no negative count", counts);
    if (counts[dim] != 1) result = stack_copies(result, dim, dim, counts[dim]);
  }
  return unshared(result, x);
}

Tensor repeat_interleave(const Tensor& x, int64_t count, std::optional<int64_t> dim) {
  expect(count >= 0, "repeat_interleave", "no negative count", count);
  const Tensor source = dim ? x : flatten(x);
  expect(source.rank() > 0, "repeat_interleave", "a dimension", "a scalar");
  const int at = wrap_dim("repeat_interleave", dim.value_or(0), source.rank());
  return unshared(stack_copies(source, at, at + 1, count), x);
}

Tensor roll(const Tensor& x, const Dims& shifts, const Dims& dims) {
  if (dims.empty() && shifts.size() == 1) return reshape(roll(flatten(x), shifts, {0}), x.shape());
  expect(shifts.size() == dims.size() && !dims.empty(), "roll", "a shift for each dimension",
         shifts, " and ", dims);
  Tensor result = x;
  for (int i = 0; i < dims.size(); ++i) {
    const int64_t length = std::max<int64_t>(extent("roll", x, dims[i]), 1);
    const int64_t cut = length - (shifts[i] % length + length) % length;
    const Tensor parts[] = {slice(result, dims[i], cut, length), slice(result, dims[i], 0, cut)};
    result = cat(parts, dims[i]);
  }
  return result;
}

Tensor pad(const Tensor& x, const Dims& widths, Scalar value) {
  expect(widths.size() % 2 == 0 && widths.size() <= 2 * x.rank(), "pad",
         "a pair of widths for each of the last dimensions", widths);
  Dims shape = x.shape();
  Tensor kept = x;
  for (int i = 0, dim = x.rank() - 1; i < widths.size(); i += 2, --dim) {
    expect(std::min(widths[i], widths[i + 1]) >= -shape[dim], "pad",
           "widths that cut no more than all", widths, " for ", x.shape());
    const int64_t before = std::min<int64_t>(widths[i], 0);
    kept = narrow(kept, dim, -before, shape[dim] + before + std::min<int64_t>(widths[i + 1], 0));
    shape[dim] = size_sum("pad", shape[dim], size_sum("pad", widths[i], widths[i + 1]));
  }
  Tensor result = full(shape, checked("pad", value, x.dtype()), x.dtype());
  Tensor inside = result;
  for (int i = 0, dim = x.rank() - 1; i < widths.size(); i += 2, --dim) {
    inside = narrow(inside, dim, std::max<int64_t>(widths[i], 0), kept.shape()[dim]);
  }
  assign(inside, kept);
  return result;
}

Tensor diag_embed(const Tensor& x, int64_t offset) {
  expect(x.rank() > 0, "diag_embed", "a dimension", "a scalar");
  Dims shape = x.shape();
  shape[x.rank() - 1] =
      size_sum("diag_embed", shape.back(), std::abs(std::max(offset, -INT64_MAX)));
  shape.push_back(shape.back());
  Tensor result = zeros(shape, x.dtype());
  assign(diagonal(result, offset, -2, -1), x);
  return result;
}

Tensor diag(const Tensor& x, int64_t offset) {
  if (x.rank() == 1) return diag_embed(x, offset);
  expect(x.rank() == 2, "diag", "a vector or a matrix", "shape ", x.shape());
  return contiguous_copy(diagonal(x, offset));
}

Tensor tril(const Tensor& x, int64_t offset) { return triangle("tril", Op::LessEqual, x, offset); }

Tensor triu(const Tensor& x, int64_t offset) {
  return triangle("triu", Op::GreaterEqual, x, offset);
}

}  // namespace finegrad
