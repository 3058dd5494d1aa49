// Tries ways to write a view from the most readable on: a subscript of the tensor as it is, one of
// the tensor reshaped, and then windows, which can follow any strides.
#include "finegrad/export/views.h"

#include <numeric>

namespace finegrad::exporting {
namespace {

// Loops by falling stride, none of which is below 1.
struct Loops {
  Shape counts;
  Shape strides;
  int64_t start;

  // Each loop that goes on where the next one ends joins it.
  Loops merged() const {
    Loops fewer{{}, {}, start};
    for (size_t i = 0; i < counts.size(); ++i) {
      if (i > 0 && fewer.strides.back() == counts[i] * strides[i]) {
        fewer.counts.back() *= counts[i];
        fewer.strides.back() = strides[i];
      } else {
        fewer.counts.push_back(counts[i]);
        fewer.strides.push_back(strides[i]);
      }
    }
    return fewer;
  }
};

// What the loops do along one dimension of a tensor.
struct Range {
  int64_t first;
  int64_t extent = 1;
  Shape loops = {};  // outermost first
};

// Nothing if a loop runs past the end of its dimension.
std::optional<std::vector<Range>> ranges_of(const Shape& sizes, const Shape& strides,
                                            const Loops& loops, bool with_windows) {
  std::vector<Range> ranges;
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    ranges.push_back({loops.start / strides[dim] % sizes[dim]});
  const Shape order = by_falling_stride(sizes, strides);
  for (int64_t loop = 0; loop < std::ssize(loops.counts); ++loop) {
    const int64_t stride = loops.strides[loop];
    const auto dim = std::ranges::find_if(order, [&](int64_t d) { return strides[d] <= stride; });
    if (dim == order.end() || stride % strides[*dim] != 0) return {};
    Range& range = ranges[*dim];
    range.extent += (loops.counts[loop] - 1) * (stride / strides[*dim]);
    range.loops.push_back(loop);
    if (range.first + range.extent > sizes[*dim] || (range.loops.size() > 1 && !with_windows))
      return {};
  }
  return ranges;
}

Slice slice_of(int64_t first, int64_t extent, int64_t step, int64_t size) {
  Slice slice;
  if (first != 0) slice.start = first;
  if (first + extent - 1 + step < size) slice.stop = first + extent;
  if (step != 1) slice.step = step;
  return slice;
}

// With one dimension for each loop, in their order.
Id follow(Writer& out, Id tensor, const Shape& strides, const std::vector<Range>& ranges,
          const Loops& loops) {
  Arguments indices;
  Shape shape;
  Shape followed;  // for each dimension of the result, its loop
  for (size_t dim = 0; dim < ranges.size(); ++dim) {
    const Range& range = ranges[dim];
    if (range.loops.empty()) {
      indices.emplace_back(range.first);
      continue;
    }
    const int64_t step = range.loops.size() == 1 ? loops.strides[range.loops[0]] / strides[dim] : 1;
    indices.emplace_back(slice_of(range.first, range.extent, step, out[tensor].shape[dim]));
    shape.push_back((range.extent - 1) / step + 1);
    followed.push_back(range.loops[0]);
  }
  tensor = out.subscript(tensor, std::move(indices), shape);
  for (size_t dim = 0; dim < ranges.size(); ++dim) {
    const Shape& nested = ranges[dim].loops;
    if (nested.size() < 2) continue;
    int64_t along = std::ranges::find(followed, nested[0]) - followed.begin();
    for (size_t i = 0; i + 1 < nested.size(); ++i) {
      const int64_t step = loops.strides[nested[i]] / strides[dim];
      const int64_t window = shape[along] - (loops.counts[nested[i]] - 1) * step;
      shape[along] = loops.counts[nested[i]];
      shape.push_back(window);
      followed.push_back(nested[i + 1]);
      tensor = out.view(".unfold", tensor, {along, window, step}, shape);
      along = std::ssize(shape) - 1;
    }
    Arguments last(along, Slice{});
    last.emplace_back(Slice{.step = loops.strides[nested.back()] / strides[dim]});
    shape[along] = loops.counts[nested.back()];
    tensor = out.subscript(tensor, std::move(last), shape);
  }
  return out.permute(tensor, inverse(followed));
}

// The shape of `size` elements in which each loop has a dimension to itself, if any has.
Shape shape_for(const Loops& loops, int64_t size) {
  Shape shape;
  for (const int64_t stride : loops.strides) {
    const int64_t inner = std::gcd(stride, size);
    shape.push_back(size / inner);
    size = inner;
  }
  shape.push_back(size);
  return squeezed(shape);
}

Id follow(Writer& out, const Numbered& source, const Loops& loops) {
  const Term& term = source.term;
  const Loops merged = loops.merged();
  Shape strides;
  for (size_t dim = 0; dim < term.shape.size(); ++dim) {
    if (term.shape[dim] != 1) strides.push_back(source.strides[dim]);
  }
  const auto as_it_is = [&](const Loops& these, bool with_windows) -> std::optional<Id> {
    const auto ranges = ranges_of(squeezed(term.shape), strides, these, with_windows);
    if (!ranges) return {};
    return follow(out, tensor_of(out, term, squeezed(term.shape)), strides, *ranges, these);
  };
  const auto reshaped = [&](const Shape& shape, bool with_windows) -> std::optional<Id> {
    const auto ranges = ranges_of(shape, row_major_strides(shape), merged, with_windows);
    if (!ranges) return {};
    const Shape sizes = squeezed(term.shape);
    const Term ordered = permute(out, term.as(sizes), by_falling_stride(sizes, strides));
    return follow(out, tensor_of(out, ordered, shape), row_major_strides(shape), *ranges, merged);
  };
  std::optional<Id> found = as_it_is(loops, false);
  if (!found) found = as_it_is(merged, false);
  if (!found) found = reshaped(shape_for(merged, source.size()), false);
  if (!found) found = as_it_is(loops, true);
  return found ? *found : reshaped({source.size()}, true).value();
}

}  // namespace

Numbered Numbered::in_order(Term term) {
  Shape strides = row_major_strides(term.shape);
  return {std::move(term), std::move(strides)};
}

Term view(Writer& out, const Numbered& source, const Walk& walk) {
  const Shape shape = walk.moving_shape();
  Shape order = by_falling_stride(shape, walk.strides);
  Loops loops{picked(shape, order), picked(walk.strides, order), offset_of(walk.rest.at[0])};
  for (size_t i = 0; i < order.size(); ++i) {
    if (loops.strides[i] > 0) continue;
    loops.start += (loops.counts[i] - 1) * loops.strides[i];
    loops.strides[i] = -loops.strides[i];
  }
  for (int dim = 0; dim < walk.rank(); ++dim) {
    if (shape[dim] == 1) order.push_back(dim);
  }
  const Term& whole = source.term;
  const Term part{picked(shape, order), whole.dtype, follow(out, source, loops), {}, whole.offsets};
  return flip(out, permute(out, part, inverse(order)), walk.strides);
}

}  // namespace finegrad::exporting
