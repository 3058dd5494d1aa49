// Reads and writes of whole arrays at offsets that another array gives.
#include "finegrad/kernels/arrays.h"
#include "finegrad/kernels/nest.h"

namespace finegrad::kernels {
namespace {

using Triple = Nest<3>;

// `patch` with each element moved by its offset. The result refers to `table`.
Patch moved(Patch patch, const Patch& offsets, int64_t* table) {
  const auto* by = reinterpret_cast<const int64_t*>(offsets.data);
  const Axis rows = patch.rows;
  const Axis columns = patch.columns;
  const int64_t down = offsets.rows.stride;
  const int64_t across = offsets.columns.stride;
  if (across == 0) {
    for (int64_t r = 0; r < rows.count; ++r) table[r] = r * rows.stride + by[r * down];
    patch.rows.table = table;
    return patch;
  }
  // Rows that all move alike share one table of columns.
  const int64_t listed = down == 0 ? 1 : rows.count;
  for (int64_t r = 0; r < listed; ++r) {
    for (int64_t c = 0; c < columns.count; ++c) {
      table[r * columns.count + c] =
          r * rows.stride + c * columns.stride + by[r * down + c * across];
    }
  }
  if (down != 0) patch.rows.count = 1;
  patch.columns = {listed * columns.count, 0, table};
  return patch;
}

void take_tile(const Triple::Patches& patches) {
  const auto& [out, from, offsets] = patches;
  int64_t table[kTileSize];
  const Patch source = moved(from, offsets, table);
  if (out.has_stride(1)) return source.load(out.data);
  TileBuffer buffer;
  source.load(buffer.data);
  out.store(Write::Store, buffer.data);
}

}  // namespace

void take(const Array& out, const Array& from, const Array& offsets) {
  if (out.layout->numel == 0) return;
  if (Triple::Patches patches; as_one_tile<3>({&out, &from, &offsets}, patches)) {
    return take_tile(patches);
  }
  const Triple nest({&out, &from, &offsets}, 0);
  nest.share(nest.stride(0, 2) == 0 ? 1 : 4,
             [](const Triple& part) { part.for_each_tile(part.ordered_tile(), take_tile); });
}

void put(Write write, const Array& out, const Array& offsets, const Array& in) {
  if (out.layout->numel == 0) return;
  const auto put_tile = [write](const Triple::Patches& patches) {
    int64_t table[kTileSize];
    TileBuffer buffer;
    moved(patches[0], patches[1], table).store(write, patches[2].read(buffer));
  };
  if (Triple::Patches patches; as_one_tile<3>({&out, &offsets, &in}, patches)) {
    return put_tile(patches);
  }
  const Triple nest({&out, &offsets, &in});
  nest.for_each_tile(nest.ordered_tile(), put_tile);
}

}  // namespace finegrad::kernels
