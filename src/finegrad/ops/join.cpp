// cat and stack: one node, whose backward hands each part its piece of the gradient.
#include "finegrad/ops/backward.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/write.h"
#include "finegrad/tensor/error.h"

namespace finegrad {
namespace {

// Calls `f(i, layout, offset)` with the piece of `whole` that each part fills. A part of lower rank
// is stacked.
template <class ShapeOf, class F>
void for_each_piece(const Layout& whole, int dim, size_t count, ShapeOf shape_of, F f) {
  Layout piece;
  int64_t offset = 0;
  for (size_t i = 0; i < count; ++i) {
    const Dims& shape = shape_of(i);
    const bool stacked = shape.size() < whole->rank();
    if (i == 0 || !(piece->sizes == shape)) {
      piece = stacked ? whole.without(dim) : Layout(shape, whole->strides);
    }
    f(i, piece, offset);
    offset += (stacked ? 1 : shape[dim]) * whole->strides[dim];
  }
}

void join_backward(Backward& b) {
  const auto shape_of = [&](size_t i) -> const Dims& { return b.edge(i).layout->sizes; };
  for_each_piece(b.node.layout, b.node.code, b.node.edge_count, shape_of,
                 [&](size_t i, const Layout& piece, int64_t offset) {
                   if (!b.wants(i)) return;
                   std::optional<Recorder::Within> one_site_for_all;
                   if (recorder != nullptr) one_site_for_all.emplace(recorder->site());
                   b.add(i, {b.buffer(), piece, offset});
                 });
}
constexpr Rule kJoin{"cat", join_backward};

Tensor join(std::span<const Tensor> parts, int dim, const Dims& shape, DType dtype) {
  Tensor result = allocate(Layout::contiguous(shape), dtype);
  bool recorded = false;
  const auto shape_of = [&](size_t i) -> const Dims& { return parts[i].shape(); };
  for_each_piece(result.layout(), dim, parts.size(), shape_of,
                 [&](size_t i, const Layout& piece, int64_t offset) {
                   run_copy({&result.storage(), piece.get(), offset}, parts[i].view());
                   recorded = recorded || parts[i].requires_grad();
                 });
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
    total += shape[along];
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
