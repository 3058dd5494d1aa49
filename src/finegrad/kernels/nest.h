// The loops that walk several strided arrays together, and their division into tiles and threads.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "finegrad/kernels/rows.h"
#include "finegrad/kernels/threads.h"
#include "finegrad/tensor/view.h"

namespace finegrad::kernels {

// The most elements that pass through a buffer at once.
inline constexpr int64_t kTileSize = 1024;

struct TileBuffer {
  alignas(64) std::byte data[kTileSize * sizeof(double)];
};

// One operand's share of a tile.
struct Patch {
  std::byte* data;
  DType dtype;
  Axis rows;
  Axis columns;

  bool has_stride(int64_t stride) const {
    return (columns.count == 1 || columns.stride == stride) &&
           (rows.count == 1 || rows.stride == stride * columns.count);
  }
  void load(void* tile) const { active.load[static_cast<int>(dtype)](tile, data, rows, columns); }
  void store(Write write, const void* tile) const {
    active.store[static_cast<int>(write)][static_cast<int>(dtype)](data, tile, rows, columns);
  }
  // Its elements in a row: where they are if that is one, or else in `buffer`.
  const void* read(TileBuffer& buffer) const {
    if (has_stride(1)) return data;
    load(buffer.data);
    return buffer.data;
  }
};

// Operands of at most two dimensions that fit one tile need no loops. Returns whether these do,
// and if so describes them in `patches`.
template <size_t N>
bool as_one_tile(const std::array<const Array*, N>& operands, std::array<Patch, N>& patches) {
  int64_t height = 1;
  int64_t width = 1;
  const auto stride_of = [](const LayoutData& layout, int dim, int64_t& size) -> int64_t {
    if (dim < 0 || layout.sizes[dim] == 1) return 0;
    size = layout.sizes[dim];
    return layout.strides[dim];
  };
#pragma GCC unroll 4
  for (size_t k = 0; k < N; ++k) {
    const LayoutData& layout = *operands[k]->layout;
    if (layout.rank() > 2) return false;
    patches[k] = {operands[k]->data,
                  operands[k]->dtype,
                  {0, stride_of(layout, layout.rank() - 2, height), nullptr},
                  {0, stride_of(layout, layout.rank() - 1, width), nullptr}};
  }
#pragma GCC unroll 4
  for (Patch& patch : patches) {
    patch.rows.count = height;
    patch.columns.count = width;
  }
  return height * width <= kTileSize;
}

struct TileShape {
  int64_t rows;
  int64_t columns;
};

// Loops over N operands, innermost first. Loop 0 runs along a tile's columns and loop 1 along its
// rows, so there are always two; any others have more than one step.
template <int N>
struct Nest {
  struct Loop {
    int64_t size;
    std::array<int64_t, N> strides;
  };
  using Pointers = std::array<std::byte*, N>;
  using Patches = std::array<Patch, N>;

  Pointers data;
  std::array<DType, N> dtypes;
  int rank = 0;
  int64_t numel = 1;
  Loop loops[kMaxRank];

  // Runs over the operands' common shape. The order is row-major, or with a `leader`, that
  // operand's order in memory.
  explicit Nest(const std::array<const Array*, N>& operands, int leader = -1) {
    int deepest = 0;
    for (int k = 0; k < N; ++k) {
      data[k] = operands[k]->data;
      dtypes[k] = operands[k]->dtype;
      deepest = std::max(deepest, operands[k]->layout->rank());
    }
    for (int back = 1; back <= deepest; ++back) {
      Loop loop = {1, {}};
      for (int k = 0; k < N; ++k) {
        const LayoutData& layout = *operands[k]->layout;
        const int dim = layout.rank() - back;
        if (dim < 0 || layout.sizes[dim] == 1) continue;
        loop.size = layout.sizes[dim];
        loop.strides[k] = layout.strides[dim];
      }
      if (loop.size != 1) insert(loop, leader);
    }
    coalesce();
  }

  int64_t stride(int loop, int operand) const { return loops[loop].strides[operand]; }

  // The same loops, with one of them cut to [begin, end).
  Nest slice(int loop, int64_t begin, int64_t end) const {
    Nest part = *this;
    part.numel = numel / loops[loop].size * (end - begin);
    part.loops[loop].size = end - begin;
    for (int k = 0; k < N; ++k) part.data[k] += begin * stride(loop, k) * size_of(dtypes[k]);
    return part;
  }

  // The outermost loop that divides about evenly among the threads, or else the longest.
  int loop_to_share(int threads) const {
    int longest = 0;
    for (int i = rank - 1; i >= 0; --i) {
      if (loops[i].size >= int64_t{8} * threads) return i;
      if (loops[i].size > loops[longest].size) longest = i;
    }
    return longest;
  }

  // Calls `f(part)` on as many threads as `cost` for each element pays for.
  template <class F>
  void share(int64_t cost, const F& f) const {
    const int threads = threads_for(numel * cost);
    if (threads == 1) return f(*this);
    const int loop = loop_to_share(threads);
    parallel_for(loops[loop].size, threads,
                 [&](int64_t begin, int64_t end) { f(slice(loop, begin, end)); });
  }

  // Whole rows or a piece of one, so that tiles follow the order of the loops.
  TileShape ordered_tile(int64_t limit = kTileSize) const {
    const int64_t width = loops[0].size;
    if (width >= limit) return {1, limit};
    return {width * loops[1].size <= limit ? loops[1].size : limit / width, width};
  }

  // Where the two inner loops make too small a tile, lets the rows run along the longest loop.
  void enlarge_tile() {
    if (loops[0].size * loops[1].size > 64) return;
    const auto shorter = [](const Loop& a, const Loop& b) { return a.size < b.size; };
    Loop* longest = std::max_element(loops + 1, loops + rank, shorter);
    std::rotate(loops + 1, longest, longest + 1);
  }

  // If an operand is read across its lines, makes the rows run along them and returns a squarer
  // tile, which uses all of each cache line that it touches.
  TileShape arrange_tile() {
    constexpr int64_t kSide = 32;
    for (int k = 0; k < N && numel > kTileSize; ++k) {
      for (int i = 1; i < rank; ++i) {
        if (stride(0, k) <= 1 || stride(i, k) != 1 || loops[i].size < kSide / 2) continue;
        std::rotate(loops + 1, loops + i, loops + i + 1);
        const int64_t width = std::min(loops[0].size, kTileSize / std::min(loops[1].size, kSide));
        return {kTileSize / width, width};
      }
    }
    enlarge_tile();
    return ordered_tile();
  }

  // Calls `f(patches)` for each tile.
  template <class F>
  void for_each_tile(TileShape shape, const F& f) const {
    Pointers plane = data;
    int64_t steps[kMaxRank] = {};
    do {
      for (int64_t r = 0; r < loops[1].size; r += shape.rows) {
        for (int64_t c = 0; c < loops[0].size; c += shape.columns) f(patches(plane, shape, r, c));
      }
    } while (next_plane(plane, steps));
  }

 private:
  // A stride of 0 has no place in memory order, so it stays where it is.
  void insert(const Loop& loop, int leader) {
    int at = rank++;
    if (leader >= 0 && loop.strides[leader] != 0) {
      for (int i = at - 1; i >= 0; --i) {
        if (stride(i, leader) > loop.strides[leader]) at = i;
      }
    }
    for (int i = rank - 1; i > at; --i) loops[i] = loops[i - 1];
    loops[at] = loop;
    numel *= loop.size;
  }

  void coalesce() {
    int last = 0;
    for (int i = 1; i < rank; ++i) {
      bool continues = true;
      for (int k = 0; k < N; ++k) continues &= stride(i, k) == stride(last, k) * loops[last].size;
      if (continues) {
        loops[last].size *= loops[i].size;
      } else if (++last != i) {
        loops[last] = loops[i];
      }
    }
    rank = std::min(rank, last + 1);
    while (rank < 2) loops[rank++] = {1, {}};
  }

  Patches patches(const Pointers& plane, TileShape shape, int64_t row, int64_t column) const {
    const int64_t height = std::min(shape.rows, loops[1].size - row);
    const int64_t width = std::min(shape.columns, loops[0].size - column);
    Patches result;
    for (int k = 0; k < N; ++k) {
      const int64_t offset = row * stride(1, k) + column * stride(0, k);
      result[k] = {plane[k] + offset * size_of(dtypes[k]),
                   dtypes[k],
                   {height, stride(1, k), nullptr},
                   {width, stride(0, k), nullptr}};
    }
    return result;
  }

  bool next_plane(Pointers& plane, int64_t* steps) const {
    for (int i = 2; i < rank; ++i) {
      const bool wraps = ++steps[i] == loops[i].size;
      const int64_t move = wraps ? 1 - loops[i].size : 1;
      for (int k = 0; k < N; ++k) plane[k] += move * stride(i, k) * size_of(dtypes[k]);
      if (!wraps) return true;
      steps[i] = 0;
    }
    return false;
  }
};

}  // namespace finegrad::kernels
