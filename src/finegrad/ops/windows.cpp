#include "finegrad/ops/windows.h"

#include "finegrad/ops/compose.h"
#include "finegrad/ops/memory_order.h"
#include "finegrad/ops/rearrange.h"
#include "finegrad/ops/record.h"
#include "finegrad/ops/statistics.h"

namespace finegrad {
namespace {

// Channels and `depth` more dimensions, with or without a batch.
void expect_image(std::string_view op, const Tensor& x, int depth) {
  expect_floating(op, x);
  expect((x.rank() == depth + 1 || x.rank() == depth + 2) && x.numel() > 0, op,
         "channels with elements, or a batch of them", "shape ", x.shape());
  expect_small(op, x.numel());
  expect_row_major(op, x);
}

Dims per_dimension(std::string_view op, const Dims& given, int depth, int64_t least) {
  const auto is_valid = [&](int64_t n) { return n >= least && n <= kMostComposed; };
  expect((given.size() == 1 || given.size() == depth) && std::ranges::all_of(given, is_valid), op,
         "a size in range for each dimension", given);
  return given.size() == depth ? given : Dims::filled(depth, given[0]);
}

// The same padding on both sides, as `pad` takes it.
Dims widths_of(const Dims& padding) {
  Dims widths;
  for (int i = 2 * padding.size() - 1; i >= 0; --i) widths.push_back(padding[i / 2]);
  return widths;
}

// A view of `x`, padded with zeros, that has the windows' positions and then their elements as its
// last dimensions.
Tensor windows(std::string_view op, const Tensor& x, const Dims& window, const Sliding& sliding) {
  const int depth = window.size();
  const Dims stride = per_dimension(op, sliding.stride, depth, 1);
  const Dims padding = per_dimension(op, sliding.padding, depth, 0);
  const Dims dilation = per_dimension(op, sliding.dilation, depth, 1);
  const Tensor padded = padding == Dims::filled(depth, 0) ? x : pad(x, widths_of(padding));
  Dims sizes = padded.shape();
  Dims strides = padded.strides();
  for (int i = 0, dim = x.rank() - depth; i < depth; ++i, ++dim) {
    const int64_t reach = (window[i] - 1) * dilation[i] + 1;
    expect(reach <= sizes[dim], op, "a window within the input", window, " for ", x.shape());
    sizes.push_back(window[i]);
    strides.push_back(strides[dim] * dilation[i]);
    sizes[dim] = (sizes[dim] - reach) / stride[i] + 1;
    strides[dim] *= stride[i];
  }
  Tensor view = restride(padded, sizes, strides);
  expect_small(op, view.numel());
  return view;
}

// The elements of `x` at `position(i)` along `dim`, for each i below `count`.
template <class F>
Tensor at_positions(const Tensor& x, int dim, int64_t count, const F& position) {
  std::vector<int64_t> positions(count);
  for (int64_t i = 0; i < count; ++i) positions[i] = position(i);
  return index_select(x, dim, from_bytes(positions.data(), {count}, DType::Int64));
}

// Pools one dimension into `count` bins, which may overlap and differ in length by one.
Tensor pool_bins(Pooling how, const Tensor& x, int dim, int64_t count) {
  const int64_t size = x.shape()[dim];
  const auto start = [&](int64_t bin) { return bin * size / count; };
  const auto length = [&](int64_t bin) { return ((bin + 1) * size - 1) / count + 1 - start(bin); };
  std::vector<int64_t> lengths(count);
  for (int64_t bin = 0; bin < count; ++bin) lengths[bin] = length(bin);
  const int64_t longest = std::ranges::max(lengths);
  // A short bin repeats its last element.
  const auto position = [&](int64_t i) {
    return start(i / longest) + std::min(i % longest, lengths[i / longest] - 1);
  };
  const bool is_even = size % count == 0;
  const Tensor bins = unflatten(is_even ? x : at_positions(x, dim, count * longest, position), dim,
                                {count, longest});
  if (how == Pooling::Max) return max_along(bins, dim + 1).first;
  if (is_even) return mean(bins, {dim + 1});
  const Tensor counts = from_bytes(lengths.data(), {count, 1}, DType::Int64);
  const auto aligned = [&](Tensor table) {
    while (table.rank() < bins.rank() - dim) table = unsqueeze(table, -1);
    return table;
  };
  return sum(where(aligned(arange(longest) < counts), bins, 0) / aligned(counts), {dim + 1});
}

// `linear`, where each group of outputs sees only its own group of inputs.
Tensor grouped_linear(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t groups) {
  expect_same_dtype("convolution", x, weight);
  const Tensor inputs = transpose(reshape(x, {-1, groups, weight.size(1)}), 0, 1);
  const Tensor filters = transpose(unflatten(weight, 0, {groups, -1}), 1, 2);
  Dims shape = x.shape();
  shape[x.rank() - 1] = weight.size(0);
  const Tensor mixed = reshape(transpose(matmul(inputs, filters), 0, 1), shape);
  return bias.defined() ? mixed + bias : mixed;
}

}  // namespace

Tensor convolution(int depth, const Tensor& x, const Tensor& weight, const Tensor& bias,
                   const Sliding& sliding, int64_t groups) {
  constexpr std::string_view kOp = "convolution";
  expect_image(kOp, x, depth);
  expect_row_major(kOp, weight);
  expect_same_dtype(kOp, x, bias);
  const int channels = x.rank() - depth - 1;
  expect(weight.rank() == depth + 2 && weight.numel() > 0 && groups > 0 &&
             weight.size(0) % groups == 0 && weight.size(1) * groups == x.size(channels) &&
             (!bias.defined() || bias.shape() == Dims{weight.size(0)}),
         kOp, "a weight and a bias for the input's channels", weight.shape(), " for ", x.shape());
  const Dims window = std::span(weight.shape().begin() + 2, static_cast<size_t>(depth));
  // As [batch..., positions..., channels, window...].
  const Tensor patches = movedim(windows(kOp, x, window, sliding), channels, channels + depth);
  expect_small(kOp, patches.numel() / 16 * (weight.size(0) / groups));
  const Tensor rows = flatten(patches, channels + depth);
  const Tensor mixed = groups == 1 ? linear(rows, flatten(weight, 1), bias)
                                   : grouped_linear(rows, flatten(weight, 1), bias, groups);
  const Tensor result = contiguous_copy(movedim(mixed, -1, channels));
  return relabel(result, Layout::contiguous(result.shape()));
}

Tensor pool(Pooling how, int depth, const Tensor& x, const Dims& window, const Sliding& sliding) {
  constexpr std::string_view kOp = "pool";
  expect_image(kOp, x, depth);
  const Dims sizes = per_dimension(kOp, window, depth, 1);
  const Dims padding = per_dimension(kOp, sliding.padding, depth, 0);
  for (int i = 0; i < depth; ++i) {
    expect(padding[i] <= sizes[i] / 2, kOp, "less padding", padding);
  }
  if (how == Pooling::Max && padding != Dims::filled(depth, 0)) {
    // Copies of the edge change no maximum, and pass its gradient to an element of the window.
    expect(per_dimension(kOp, sliding.dilation, depth, 1) == Dims::filled(depth, 1), kOp,
           "no dilation beside padding", sliding.dilation);
    return pool(how, depth, extend(x, widths_of(padding), Border::Replicate), sizes,
                {sliding.stride});
  }
  const Tensor rows = flatten(windows(kOp, x, sizes, sliding), x.rank());
  return how == Pooling::Max ? max_along(rows, -1).first : mean(rows, {-1});
}

// The last dimension goes first, so that of equal maxima the first in row-major order wins.
Tensor adaptive_pool(Pooling how, int depth, const Tensor& x, const Dims& sizes) {
  constexpr std::string_view kOp = "adaptive_pool";
  expect_image(kOp, x, depth);
  expect(sizes.size() == depth, kOp, "a size for each dimension", sizes);
  const Dims counts = per_dimension(kOp, sizes, depth, 1);
  Tensor result = x;
  for (int i = depth - 1; i >= 0; --i) {
    result = pool_bins(how, result, x.rank() - depth + i, counts[i]);
  }
  return result;
}

Tensor extend(const Tensor& x, const Dims& widths, Border border) {
  const int depth = widths.size() / 2;
  expect(depth >= 1 && depth <= 2 && widths.size() % 2 == 0, "pad", "one or two pairs", widths);
  expect_image("pad", x, depth);
  Tensor result = x;
  for (int i = 0, dim = x.rank() - 1; i < widths.size(); i += 2, --dim) {
    const int64_t size = x.shape()[dim];
    const int64_t most = border == Border::Replicate  ? kMostComposed
                         : border == Border::Circular ? size
                                                      : size - 1;
    expect(std::min(widths[i], widths[i + 1]) >= 0 && std::max(widths[i], widths[i + 1]) <= most,
           "pad", "widths that the input can fill", widths, " for ", x.shape());
    result = at_positions(result, dim, widths[i] + size + widths[i + 1], [&](int64_t padded) {
      const int64_t at = padded - widths[i];
      if (border == Border::Circular) return (at + size) % size;
      const int64_t nearest = std::clamp<int64_t>(at, 0, size - 1);
      return border == Border::Replicate ? nearest : 2 * nearest - at;
    });
  }
  return result;
}

}  // namespace finegrad
