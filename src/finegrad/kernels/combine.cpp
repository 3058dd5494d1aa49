// Accumulations and reductions of whole arrays.
#include <limits>

#include "finegrad/kernels/arrays.h"
#include "finegrad/kernels/nest.h"
#include "finegrad/tensor/pool.h"

namespace finegrad::kernels {
namespace {

// Operand 0 is the destination and operand 1 the source.
using Pair = Nest<2>;

// The most elements in a tile that needs no buffer.
constexpr int64_t kDirectTileSize = 16 * kTileSize;
// The most tiles that are added to one element in a row, before a sum is halved.
constexpr int64_t kLongestChain = 16;

bool reduces(const Pair& nest, int loop) {
  return nest.loops[loop].size > 1 && nest.stride(loop, 0) == 0;
}

// Whether two positions reach one element of the destination, other than by a stride of 0.
bool may_collide(const Pair& nest) {
  for (int i = 0; i < nest.rank; ++i) {
    int64_t reach = 0;
    for (int j = 0; j < nest.rank; ++j) {
      if (j == i || nest.stride(j, 0) > nest.stride(i, 0)) continue;
      reach += (nest.loops[j].size - 1) * nest.stride(j, 0);
    }
    if (nest.stride(i, 0) != 0 && nest.stride(i, 0) <= reach) return true;
  }
  return false;
}

void merge_tile(Write write, const Pair::Patches& patches) {
  TileBuffer buffer;
  patches[0].store(write, patches[1].read(buffer));
}

void merge_tiles(Write write, const Pair& nest, TileShape shape) {
  nest.for_each_tile(shape, [write](const Pair::Patches& patches) { merge_tile(write, patches); });
}

// A tile in the order of the loops, and a large one if the source needs no buffer.
TileShape source_tile(const Pair& nest) {
  if (nest.stride(0, 1) != 1) return nest.ordered_tile();
  const int64_t width = nest.loops[0].size;
  if (nest.stride(1, 1) == width) return nest.ordered_tile(kDirectTileSize);
  return width >= 64 ? TileShape{1, kDirectTileSize} : nest.ordered_tile();
}

// Dense stand-ins for the destination of a reduction, into which parts of it can go separately.
class Partials {
 public:
  Partials(Write write, const Pair& nest, int64_t count)
      : write_(write), back_(kept_loops(nest)), buffer_(static_cast<size_t>(count * bytes())) {
    const DType dtype = nest.dtypes[0];
    alignas(double) std::byte value[sizeof(double)];
    // Only minus zero leaves the sign of every zero as it is.
    (write == Write::Sum ? Scalar(-0.0) : identity_of(write, dtype)).store(value, dtype);
    map_kernel(Op::Copy, dtype, dtype)(buffer_.data(), value, nullptr, nullptr, count * back_.numel,
                                       1);
  }

  Pair redirect(Pair part, int64_t index) const {
    part.data[0] = buffer_.data() + index * bytes();
    for (int i = 0; i < part.rank; ++i) part.loops[i].strides[0] = back_.stride(i, 1);
    return part;
  }

  void merge_back(int64_t index) {
    back_.data[1] = buffer_.data() + index * bytes();
    merge_tiles(write_, back_, back_.ordered_tile(kDirectTileSize));
  }

 private:
  // The loops from a stand-in to the destination.
  static Pair kept_loops(const Pair& nest) {
    Pair back = nest;
    back.numel = 1;
    for (int i = 0; i < nest.rank; ++i) {
      if (reduces(nest, i)) {
        back.loops[i] = {1, {}};
      } else {
        back.loops[i].strides[1] = back.numel;
        back.numel *= nest.loops[i].size;
      }
    }
    return back;
  }
  int64_t bytes() const { return back_.numel * size_of(back_.dtypes[0]); }

  Write write_;
  Pair back_;
  pool::Buffer buffer_;
};

// The outermost loop along which to halve a sum whose chain of additions is too long, or -1.
int loop_to_halve(const Pair& nest, TileShape shape) {
  int outermost = -1;
  int64_t chain = 1;
  for (int i = 0; i < nest.rank; ++i) {
    const int64_t tile = i == 0 ? shape.columns : i == 1 ? shape.rows : 1;
    if (!reduces(nest, i) || nest.loops[i].size <= tile) continue;
    chain *= (nest.loops[i].size + tile - 1) / tile;
    outermost = i;
  }
  return chain > kLongestChain ? outermost : -1;
}

void reduce_serially(Write write, const Pair& nest) {
  const TileShape shape = source_tile(nest);
  const bool rounds = write == Write::Sum && is_floating(nest.dtypes[0]);
  const int loop = rounds ? loop_to_halve(nest, shape) : -1;
  if (loop < 0) return merge_tiles(write, nest, shape);
  const int64_t size = nest.loops[loop].size;
  reduce_serially(write, nest.slice(loop, 0, size / 2));
  Partials second(write, nest, 1);
  reduce_serially(write, second.redirect(nest.slice(loop, size / 2, size), 0));
  second.merge_back(0);
}

void reduce(Write write, const Pair& nest) {
  const int threads = threads_for(nest.numel / 2);
  if (threads == 1 || may_collide(nest)) return reduce_serially(write, nest);
  const int loop = nest.loop_to_share(threads);
  const int64_t size = nest.loops[loop].size;
  if (!reduces(nest, loop)) {
    return parallel_for(size, threads, [&](int64_t begin, int64_t end) {
      reduce_serially(write, nest.slice(loop, begin, end));
    });
  }
  const int64_t parts = std::min<int64_t>(size, threads);
  Partials partials(write, nest, parts);
  parallel_for(parts, threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Pair part = nest.slice(loop, size * i / parts, size * (i + 1) / parts);
      reduce_serially(write, partials.redirect(part, i));
    }
  });
  for (int64_t i = 0; i < parts; ++i) partials.merge_back(i);
}

}  // namespace

void combine(Write write, const Array& out, const Array& in) {
  if (out.layout->numel == 0 || in.layout->numel == 0) return;
  if (Pair::Patches patches; as_one_tile<2>({&out, &in}, patches))
    return merge_tile(write, patches);
  const bool ordered = write == Write::Store || write == Write::Add;
  Pair nest({&out, &in}, ordered ? -1 : 1);
  bool reduction = false;
  for (int i = 0; i < nest.rank; ++i) reduction |= reduces(nest, i);
  if (!ordered) nest.enlarge_tile();
  if (reduction && !ordered) return reduce(write, nest);
  if (reduction || nest.numel <= kTileSize || may_collide(nest)) {
    return merge_tiles(write, nest, source_tile(nest));
  }
  nest = Pair({&out, &in}, 0);
  nest.share(1, [write](Pair part) {
    const TileShape shape = part.stride(0, 1) > 1 ? part.arrange_tile() : source_tile(part);
    merge_tiles(write, part, shape);
  });
}

}  // namespace finegrad::kernels
