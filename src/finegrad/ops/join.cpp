// One node, whose backward hands each part its piece of the gradient.
#include "finegrad/ops/join.h"

#include "finegrad/kernels/rows.h"
#include "finegrad/ops/backward.h"
#include "finegrad/ops/compose.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/observer.h"

namespace finegrad {
namespace {

// A piece of a contiguous whole, as rows of the elements from the joined dimension on.
struct Piece {
  const Layout& whole;
  int dim;
  int64_t offset = 0;
  kernels::Axis rows{1, 1, nullptr};
  kernels::Axis columns{0, 1, nullptr};

  Piece(const Layout& joined, int along) : whole(joined), dim(along) {
    for (int k = 0; k < whole->rank(); ++k) (k < dim ? rows.count : rows.stride) *= whole->sizes[k];
  }

  // Moves on to the piece that the next part fills. A part of lower rank is stacked.
  void advance(const LayoutData& part) {
    offset += columns.count;
    columns.count = (part.rank() < whole->rank() ? 1 : part.sizes[dim]) * whole->strides[dim];
  }

  Layout layout(const LayoutData& part) const {
    return part.rank() < whole->rank() ? whole.without(dim) : Layout(part.sizes, whole->strides);
  }

  // Whether a row kernel can move the part, which spares finding the piece's layout.
  bool is_tile(const LayoutData& part) const {
    return part.contiguous && part.numel > 0 && part.numel <= kSingleThreaded;
  }
};

void add_tile(const Backward& b, size_t i, const Piece& piece) {
  const DType dtype = b.node.dtype;
  const std::byte* from = b.buffer()->storage->at(piece.offset);
  const GradientRow to = b.row(i);
  if (!to.add) {
    return kernels::active.load[static_cast<int>(dtype)](to.data, from, piece.rows, piece.columns);
  }
  for (int64_t r = 0; r < piece.rows.count; ++r) {
    std::byte* row = to.data + r * piece.columns.count * size_of(dtype);
    kernels::map_kernel(Op::Add, dtype, dtype)(
        row, row, from + r * piece.rows.stride * size_of(dtype), nullptr, piece.columns.count, 0);
  }
}

void join_backward(Backward& b) {
  Piece piece(b.node.layout, b.node.code);
  for (size_t i = 0; i < b.node.edge_count; ++i) {
    const Edge& edge = b.edge(i);
    piece.advance(*edge.layout);
    if (!b.wants(i)) continue;
    if (!b.sweep.recorded && piece.is_tile(*edge.layout) && edge.node->dtype == b.node.dtype) {
      add_tile(b, i, piece);
      if (const Observed op("cat"); op)
        op.writes(View{b.sweep.buffers[b.target_slot(i)]->storage.get()});
      continue;
    }
    std::optional<Recorder::Within> one_site_for_all;
    if (recorder != nullptr) one_site_for_all.emplace(recorder->site());
    b.add(i, {b.buffer(), piece.layout(*edge.layout), piece.offset});
  }
}
constexpr Rule kJoin{"cat", join_backward};

Tensor join(std::span<const Tensor> parts, int dim, const Dims& shape, DType dtype) {
  Tensor result = allocate(Layout::contiguous(shape), dtype);
  const Observed op("cat");
  if (op) op.notes(result, parts);
  const kernels::StoreKernel store =
      kernels::active.store[static_cast<int>(Write::Store)][static_cast<int>(dtype)];
  bool recorded = false;
  Piece piece(result.layout(), dim);
  for (const Tensor& part : parts) {
    piece.advance(*part.layout());
    recorded = recorded || part.requires_grad();
    if (!is_tracing() && piece.is_tile(*part.layout()) && part.dtype() == dtype) {
      store(result.storage().at(piece.offset), part.view().data(), piece.rows, piece.columns);
    } else {
      run_copy({&result.storage(), piece.layout(*part.layout()).get(), piece.offset}, part.view());
    }
  }
  if (recorded && modes.grad_enabled) {
    Node& node = attach(result, kJoin, parts.size(), 0);
    node.code = static_cast<uint8_t>(dim);
    for (size_t i = 0; i < parts.size(); ++i) node.edges()[i] = parts[i].edge();
  }
  return result;
}

DType common_type(std::string_view op, std::span<const Tensor> parts) {
  if (parts.empty()) fail(op, ": expected at least one tensor");
  DType dtype = parts[0].dtype();
  for (const Tensor& part : parts) dtype = std::max(dtype, part.dtype());
  return dtype;
}

}  // namespace

Tensor cat(std::span<const Tensor> parts, int64_t dim) {
  FINEGRAD_NOTE_CALLER();
  const DType dtype = common_type("cat", parts);
  // PyTorch lets a tensor of shape [0] stand for nothing beside tensors of any shape.
  const auto is_nothing = [](const Tensor& x) { return x.rank() == 1 && x.numel() == 0; };
  const auto has_rows = [](const Tensor& x) { return x.rank() > 1; };
  if (std::ranges::any_of(parts, is_nothing) && std::ranges::any_of(parts, has_rows)) {
    Dims nothing = std::ranges::find_if(parts, has_rows)->shape();
    nothing[wrap_dim("cat", dim, nothing.size())] = 0;
    std::vector<Tensor> shaped;
    for (const Tensor& part : parts) {
      shaped.push_back(is_nothing(part) ? relabel(clone(part), Layout::contiguous(nothing)) : part);
    }
    return cat(shaped, dim);
  }
  if (parts[0].rank() == 0) fail("cat: 0-d tensors cannot be concatenated; use stack");
  const int along = wrap_dim("cat", dim, parts[0].rank());
  Dims shape = parts[0].shape();
  int64_t total = 0;
  for (const Tensor& part : parts) {
    if (part.rank() == shape.size()) shape[along] = part.shape()[along];
    if (!(part.shape() == shape)) {
      fail("cat: shapes ", parts[0].shape(), " and ", part.shape(), " differ outside dimension ",
           along);
    }
    total = size_sum("cat", total, shape[along]);
  }
  shape[along] = total;
  return join(parts, along, shape, dtype);
}

Tensor stack(std::span<const Tensor> parts, int64_t dim) {
  FINEGRAD_NOTE_CALLER();
  const DType dtype = common_type("stack", parts);
  Dims shape = parts[0].shape();
  for (const Tensor& part : parts) {
    if (!(part.shape() == shape)) fail("stack: shapes ", shape, " and ", part.shape(), " differ");
  }
  const int along = wrap_dim("stack", dim, shape.size() + 1);
  shape.insert(along, std::ssize(parts));
  return join(parts, along, shape, dtype);
}

}  // namespace finegrad
