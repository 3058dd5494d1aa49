// Elementwise ops on whole arrays.
#include "finegrad/kernels/arrays.h"
#include "finegrad/kernels/nest.h"

namespace finegrad::kernels {
namespace {

// Roughly, and in the units of threads_for.
int64_t cost_of(Op op, DType dtype) {
  const bool costly = op == Op::Pow || (info(op).domain == Domain::Real && op != Op::Div);
  return (costly ? 4 : 1) * (size_of(dtype) == 8 ? 2 : 1);
}

template <size_t N>
void map_tile(MapKernel kernel, const std::array<Patch, N>& patches) {
  TileBuffer buffers[N];
  const void* in[3] = {};
  unsigned uniform = 0;
#pragma GCC unroll 3
  for (size_t k = 1; k < N; ++k) {
    const bool repeats = patches[k].has_stride(0);
    uniform |= unsigned{repeats} << (k - 1);
    in[k - 1] = repeats ? patches[k].data : patches[k].read(buffers[k]);
  }
  const Patch& out = patches[0];
  const bool direct = out.has_stride(1);
  kernel(direct ? out.data : buffers[0].data, in[0], in[1], in[2],
         out.rows.count * out.columns.count, uniform);
  if (!direct) out.store(Write::Store, buffers[0].data);
}

// Within one dtype, loading or storing the tile is the whole copy.
void copy_tile(const Patch& out, const Patch& in) {
  if (out.has_stride(1)) return in.load(out.data);
  TileBuffer buffer;
  out.store(Write::Store, in.read(buffer));
}

// Whether the kernel is best run on each row where it lies.
template <int N>
bool has_long_rows(const Nest<N>& nest) {
  for (int k = 1; k < N; ++k) {
    if (nest.stride(0, k) > 1) return false;
  }
  return nest.stride(0, 0) == 1 && nest.loops[0].size >= 64;
}

template <size_t N>
void map_arrays(Op op, const std::array<const Array*, N>& operands) {
  const DType dtype = operands[N - 1]->dtype;
  const MapKernel kernel = map_kernel(op, operands[0]->dtype, dtype);
  const bool copies = op == Op::Copy && operands[0]->dtype == dtype;
  const auto run_tile = [&](const std::array<Patch, N>& patches) {
    copies ? copy_tile(patches[0], patches[1]) : map_tile(kernel, patches);
  };
  if (std::array<Patch, N> patches; as_one_tile(operands, patches)) return run_tile(patches);
  Nest<N> nest(operands, 0);
  const TileShape shape =
      has_long_rows(nest) ? TileShape{1, nest.loops[0].size} : nest.arrange_tile();
  nest.share(cost_of(op, dtype), [&](const Nest<N>& part) { part.for_each_tile(shape, run_tile); });
}

// Runs the kernel once if every operand is a short row or a single element.
bool map_short_row(Op op, const Array& out, std::span<const Array> in) {
  const int64_t numel = out.layout->numel;
  if (!out.layout->contiguous || numel > 8 * kTileSize) return false;
  const void* data[3] = {};
  unsigned uniform = 0;
  for (size_t k = 0; k < in.size(); ++k) {
    const LayoutData& layout = *in[k].layout;
    data[k] = in[k].data;
    if (layout.numel == numel && layout.contiguous) continue;
    if (layout.numel != 1) return false;
    uniform |= 1U << k;
  }
  map_kernel(op, out.dtype, in.back().dtype)(out.data, data[0], data[1], data[2], numel, uniform);
  return true;
}

}  // namespace

void map(Op op, const Array& out, std::span<const Array> in) {
  if (out.layout->numel == 0 || map_short_row(op, out, in)) return;
  if (in.size() == 1) return map_arrays<2>(op, {&out, &in[0]});
  if (in.size() == 2) return map_arrays<3>(op, {&out, &in[0], &in[1]});
  map_arrays<4>(op, {&out, &in[0], &in[1], &in[2]});
}

}  // namespace finegrad::kernels
