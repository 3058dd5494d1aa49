#include "finegrad/export/walk.h"

#include <numeric>
#include <set>

namespace finegrad::exporting {
namespace {

// More slices than this read worse, and run slower, than a table of indices.
constexpr size_t kFewRuns = 4;
// Beyond two, runs that are shorter than this on average are chance.
constexpr int64_t kShortRun = 3;
constexpr size_t kDeepestNesting = 5;

// A grid as lines along one dimension.
struct Lines {
  Lines(const Grid& of, int dim)
      : grid(of),
        length(of.shape[dim]),
        step(numel(Shape(of.shape.begin() + dim + 1, of.shape.end()))) {}

  // Whether `holds(number i, number j)` in every line.
  template <class F>
  bool all(int64_t i, int64_t j, const F& holds) const {
    for (size_t start = 0; start < grid.at.size(); start += length * step) {
      for (size_t at = start; at < start + step; ++at) {
        if (!holds(grid.at[at + i * step], grid.at[at + j * step])) return false;
      }
    }
    return true;
  }

  // How many numbers from `begin` on are evenly spaced, alike in all lines.
  int64_t run(int64_t begin) const {
    if (begin + 1 >= length) return length - begin;
    const int64_t gap = stride(begin);
    const auto is_next = [&](int64_t a, int64_t b) {
      return b - a == gap && block_of(a) == block_of(b);
    };
    int64_t end = begin + 1;
    while (end < length && all(end - 1, end, is_next)) ++end;
    return end - begin;
  }
  int64_t stride(int64_t at) const { return grid.at[(at + 1) * step] - grid.at[at * step]; }

  const Grid& grid;
  int64_t length, step;
};

Grid sliced(const Grid& grid, int dim, int64_t begin, int64_t end) {
  const Lines lines(grid, dim);
  Grid part{grid.shape, {}};
  part.shape[dim] = end - begin;
  for (auto line = grid.at.begin(); line != grid.at.end(); line += lines.length * lines.step)
    part.at.insert(part.at.end(), line + begin * lines.step, line + end * lines.step);
  return part;
}

Grid sum(const Grid& a, const Grid& b) {
  Shape shape = a.shape;
  for (size_t dim = 0; dim < shape.size(); ++dim) shape[dim] = std::max(shape[dim], b.shape[dim]);
  Grid total = a.stretched(shape);
  const Grid other = b.stretched(shape);
  for (size_t i = 0; i < total.at.size(); ++i) total.at[i] += other.at[i];
  return total;
}

// Whether all runs of `length` numbers are the first one, moved.
bool repeats(const Shape& numbers, int64_t length) {
  for (int64_t i = length; i < std::ssize(numbers); ++i) {
    if (numbers[i] - numbers[i - i % length] != numbers[i % length] - numbers[0]) return false;
  }
  return true;
}

// How many addresses from the first on are one slice, or one stack of separate tensors.
int64_t first_run(const Shape& addresses) {
  std::set<Id> seen;
  const auto repeated = std::ranges::find_if(
      addresses, [&](int64_t address) { return !seen.insert(block_of(address)).second; });
  const Grid list{{std::ssize(addresses)}, addresses};
  return std::max<int64_t>(Lines(list, 0).run(0), repeated - addresses.begin());
}

}  // namespace

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size());
  int64_t step = 1;
  for (size_t dim = shape.size(); dim-- > 0; step *= shape[dim])
    strides[dim] = shape[dim] == 1 ? 0 : step;
  return strides;
}

Shape offsets_of(const Shape& shape, const Shape& strides) {
  Shape offsets = {0};
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1) continue;
    Shape longer;
    longer.reserve(offsets.size() * shape[dim]);
    for (const int64_t start : offsets) {
      for (int64_t i = 0; i < shape[dim]; ++i) longer.push_back(start + i * strides[dim]);
    }
    offsets = std::move(longer);
  }
  return offsets;
}

Shape by_falling_stride(const Shape& shape, const Shape& strides) {
  Shape order;
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    if (shape[dim] != 1) order.push_back(dim);
  }
  std::ranges::stable_sort(order, std::greater(),
                           [&](int64_t dim) { return std::abs(strides[dim]); });
  return order;
}

Shape picked(const Shape& from, const Shape& positions) {
  Shape numbers;
  numbers.reserve(positions.size());
  for (const int64_t position : positions) numbers.push_back(from[position]);
  return numbers;
}

Shape inverse(const Shape& order) {
  Shape back(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) back[order[i]] = i;
  return back;
}

Grid Grid::stretched(const Shape& to) const {
  return to == shape ? *this : Grid{to, picked(at, offsets_of(to, row_major_strides(shape)))};
}

Grid Grid::collapsed() const {
  Grid fewer = *this;
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    const Lines lines(fewer, dim);
    int64_t same = 1;
    while (same < lines.length && lines.all(0, same, std::equal_to())) ++same;
    if (same > 1 && same == lines.length) fewer = sliced(fewer, dim, 0, 1);
  }
  return fewer;
}

Walk Walk::through(const Shape& shape, Grid addresses) {
  Walk walk{shape, Shape(shape.size()), std::move(addresses)};
  walk.settle();
  return walk;
}

Walk Walk::strided(Shape shape, Shape strides, int64_t start) {
  Grid first{Shape(shape.size(), 1), {start}};
  Walk walk{std::move(shape), std::move(strides), std::move(first)};
  walk.settle();
  return walk;
}

Walk Walk::of_rows(const Shape& lanes, Shape starts, int64_t size, int64_t pitch) {
  Walk walk{lanes, Shape(lanes.size()), {lanes, std::move(starts)}};
  walk.shape.push_back(size);
  walk.strides.push_back(pitch);
  walk.rest.shape.push_back(1);
  walk.settle();
  return walk;
}

void Walk::settle() {
  for (int dim = 0; dim < rank(); ++dim) {
    if (shape[dim] == 1) strides[dim] = 0;
    if (!varies(dim) || strides[dim] == 0) continue;
    Shape line(rank(), 1);
    line[dim] = shape[dim];
    rest = sum(rest, {line, offsets_of(line, strides)});
    strides[dim] = 0;
  }
  for (int dim = 0; dim < rank(); ++dim) {
    const Lines lines(rest, dim);
    if (!varies(dim) || lines.run(0) != lines.length) continue;
    strides[dim] = lines.stride(0);
    rest = sliced(rest, dim, 0, 1);
  }
}

bool Walk::is_in_one_block() const {
  const auto [low, high] = std::ranges::minmax(rest.at);
  return block_of(low) == block_of(high);
}

Shape Walk::moving_shape() const {
  Shape moving = rest.shape;
  for (int dim = 0; dim < rank(); ++dim) {
    if (strides[dim] != 0) moving[dim] = shape[dim];
  }
  return moving;
}

Grid Walk::addresses() const {
  const Shape moving = moving_shape();
  return sum(rest, {moving, offsets_of(moving, strides)});
}

bool Walk::strides_may_meet() const {
  const Shape order = by_falling_stride(shape, strides);
  int64_t covered = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    const int64_t stride = std::abs(strides[*dim]);
    if (stride != 0 && stride < covered) return true;
    covered += (shape[*dim] - 1) * stride;
  }
  return false;
}

int64_t Walk::reach() const {
  int64_t total = 0;
  for (int dim = 0; dim < rank(); ++dim) total += (shape[dim] - 1) * std::abs(strides[dim]);
  return total;
}

Walk Walk::slice(int dim, int64_t begin, int64_t end) const {
  Walk part{shape, strides, varies(dim) ? sliced(rest, dim, begin, end) : rest};
  part.shape[dim] = end - begin;
  for (int64_t& address : part.rest.at) address += begin * strides[dim];
  part.settle();
  return part;
}

Walk Walk::operator+(const Walk& other) const {
  Walk total{shape, strides, sum(rest, other.rest)};
  for (int dim = 0; dim < rank(); ++dim) total.strides[dim] += other.strides[dim];
  total.settle();
  return total;
}

std::optional<Split> split_into_runs(const Walk& walk) {
  std::optional<Split> best;
  size_t pieces = 1;
  for (int dim = 0; dim < walk.rank(); ++dim) {
    if (!walk.varies(dim)) continue;
    const Lines lines(walk.rest, dim);
    Split split{dim, {}};
    for (int64_t at = 0; at < lines.length; split.ends.push_back(at)) {
      if (split.ends.size() == kFewRuns) return {};
      // Any two numbers are a run, which must not cut a longer one short.
      const int64_t run = lines.run(at);
      at += run == 2 && lines.run(at + 1) > 2 ? 1 : run;
    }
    if (split.ends.size() > 2 && lines.length < kShortRun * std::ssize(split.ends)) return {};
    pieces *= split.ends.size();
    if (!best || split.ends.size() < best->ends.size()) best = std::move(split);
  }
  return pieces <= kFewRuns * kFewRuns ? best : std::nullopt;
}

std::optional<Split> split_by_block(const Walk& walk) {
  Grid blocks = walk.rest;
  for (int64_t& address : blocks.at) address = block_of(address);
  blocks = blocks.collapsed();
  const size_t distinct = std::set(blocks.at.begin(), blocks.at.end()).size();
  std::optional<Split> first;
  size_t pieces = 1;
  for (int dim = 0; dim < walk.rank(); ++dim) {
    const Lines lines(blocks, dim);
    Split split{dim, {}};
    for (int64_t at = 1; at <= lines.length; ++at) {
      if (at == lines.length || !lines.all(at - 1, at, std::equal_to())) split.ends.push_back(at);
    }
    pieces *= split.ends.size();
    if (!first && split.ends.size() > 1) first = std::move(split);
  }
  if (pieces > 2 * distinct + kFewRuns) return {};
  // Many irregular pieces are better picked from all at once.
  int64_t begin = 0;
  for (const int64_t end : distinct > 2 ? first->ends : Shape()) {
    if (Lines(walk.rest, first->dim).run(begin) < end - begin) return {};
    begin = end;
  }
  return first;
}

// Neighbours among `addresses` are `unit` positions apart. False if they follow no nested loops.
bool Nesting::cut(const Shape& addresses, int64_t unit) {
  const int64_t count = std::ssize(addresses);
  const int64_t run = first_run(addresses);
  if (run == count) return true;
  const auto fits = [&](int64_t length) {
    return count % length == 0 && repeats(addresses, length);
  };
  // A run may go on through several turns of the outer loop, as it does round a ring of rows.
  int64_t length = std::gcd(run, count);
  if (length < 2 || !fits(length)) {
    for (length = 2; 2 * length <= count && !fits(length);) ++length;
    if (2 * length > count) return false;
  }
  nest(length * unit);
  cut(picked(addresses, offsets_of({count / length}, {length})), length * unit);
  return true;
}

void Nesting::nest(int64_t length) {
  const auto nests = [&](int64_t other) {
    return other != length && (length % other == 0 || other % length == 0);
  };
  if (length > 1 && length < count_ && count_ % length == 0 && cuts_.size() < kDeepestNesting &&
      std::ranges::all_of(cuts_, nests)) {
    cuts_.insert(std::ranges::lower_bound(cuts_, length), length);
  }
}

void Nesting::fit(const Shape& addresses) {
  if (cut(addresses, 1)) return;
  Shape blocks = addresses;
  for (int64_t& address : blocks) address = start_of(block_of(address));
  cut(blocks, 1);
}

Shape Nesting::shape() const {
  Shape sizes;
  int64_t outer = count_;
  for (auto inner = cuts_.rbegin(); inner != cuts_.rend(); outer = *inner++)
    sizes.push_back(outer / *inner);
  sizes.push_back(outer);
  return sizes;
}

}  // namespace finegrad::exporting
