// Each rule runs its kernel, or the same formula as ops if the sweep is itself recorded.
#include "finegrad/ops/fused.h"

#include "finegrad/ops/backward.h"
#include "finegrad/ops/compose.h"

namespace finegrad {
namespace {

// Lines whose elements are apart must stay in the cache from one pass to the next.
constexpr int64_t kLargestSlab = 16384;

// The dimensions from `first` to just before `end`. A node keeps them in one byte.
struct DimRange {
  int first;
  int end;

  static DimRange unpack(uint8_t bits) { return {bits & 15, bits >> 4}; }
  uint8_t pack() const { return static_cast<uint8_t>(first | end << 4); }

  Dims list() const {
    Dims dims;
    for (int dim = first; dim < end; ++dim) dims.push_back(dim);
    return dims;
  }

  kernels::Lines lines(const Dims& shape) const {
    kernels::Lines sizes{1, 1, 1};
    for (int dim = 0; dim < shape.size(); ++dim) {
      (dim < first ? sizes.outer : dim < end ? sizes.count : sizes.inner) *= shape[dim];
    }
    return sizes;
  }

  Dims reduce(const Dims& shape, bool keepdim) const {
    Dims rest;
    for (int dim = 0; dim < shape.size(); ++dim) {
      const bool gone = dim >= first && dim < end;
      if (!gone || keepdim) rest.push_back(gone ? 1 : shape[dim]);
    }
    return rest;
  }
};

// Nothing unless `dims` are neighbours in rising order.
std::optional<DimRange> range_of(const Dims& dims, int rank) {
  if (dims.empty()) return DimRange{0, rank};
  const int64_t first = dims[0] < 0 ? dims[0] + rank : dims[0];
  if (first < 0 || first > rank - dims.size()) return std::nullopt;
  for (int i = 1; i < dims.size(); ++i) {
    if (dims[i] != first + i && dims[i] != first + i - rank) return std::nullopt;
  }
  return DimRange{static_cast<int>(first), static_cast<int>(first) + dims.size()};
}

bool can_fuse(const Tensor& x) {
  return !is_tracing() && is_floating(x.dtype()) && x.numel() > 0 && !x.layout()->shift.amount;
}

bool reads_operand(LineOp op) { return op == LineOp::SquaredDeviations || op == LineOp::LogSumExp; }
bool reads_result(LineOp op) { return op >= LineOp::LogSumExp; }

Tensor line_gradient(const Backward& b, LineOp op, DimRange range) {
  const Dims& shape = b.edge(0).layout->sizes;
  const Dims dims = range.list();
  const auto aligned = [&](const Tensor& values) {
    return reduces(op) ? reshape(values, range.reduce(shape, true)) : values;
  };
  Tensor g = aligned(b.grad());
  const Tensor x = reads_operand(op) ? b.saved_operand(0, 0) : Tensor();
  const Tensor r = reads_result(op) ? aligned(b.saved_result(b.node.saved_count - 1)) : Tensor();
  switch (op) {
    case LineOp::Sum:
      return g;
    case LineOp::Mean:
      return g / range.lines(shape).count;
    case LineOp::SquaredDeviations:
      return 2 * g * (x - mean(x, dims, true));
    case LineOp::LogSumExp:
      return g * exp(x - r);
    case LineOp::Softmax:
      return r * (g - sum(g * r, dims, true));
    default:
      return g - exp(r) * sum(g, dims, true);
  }
}

void lines_backward(Backward& b) {
  const auto op = static_cast<LineOp>(b.node.code);
  const DimRange range = DimRange::unpack(b.node.reads);
  if (b.sweep.recorded) return b.add(0, line_gradient(b, op, range));
  const GradientRow target = b.row(0);
  kernels::differentiate_lines(
      op, b.node.dtype, range.lines(b.edge(0).layout->sizes),
      {target.data, reads_operand(op) ? b.node.saved().front().view().data() : nullptr,
       reads_result(op) ? b.node.saved().back().view().data() : nullptr, b.buffer()->storage->data,
       target.add});
}
constexpr Rule kLines{"a reduction", lines_backward};

// The edges of a normalisation are its operand, scale and bias. It saves the first two, and then
// the moments with `eps` after them.
enum NormSlot : uint8_t { kOperand, kScale, kBias, kMoments = kBias };

void add_norm_by_ops(const Backward& b, const Dims& dims, bool centred) {
  const auto centre = [&](const Tensor& x) { return centred ? x - mean(x, dims, true) : x; };
  const Tensor g = b.grad();
  const Tensor deviations = centre(b.saved_operand(kOperand, kOperand));
  const Tensor eps = select(b.saved(kMoments), 0, -1);
  const Tensor factor = rsqrt(mean(square(deviations), dims, true) + eps);
  const Tensor unit = deviations * factor;
  if (b.wants(kScale)) b.add(kScale, g * unit);
  if (b.wants(kBias)) b.add(kBias, g);
  if (!b.wants(kOperand)) return;
  const Tensor to_unit = b.node.saved()[kScale].storage ? g * b.saved_operand(kScale, kScale) : g;
  b.add(kOperand, (centre(to_unit) - unit * mean(to_unit * unit, dims, true)) * factor);
}

void norm_backward(Backward& b) {
  const DimRange range = DimRange::unpack(b.node.reads);
  const bool centred = b.node.code != 0;
  if (b.sweep.recorded) return add_norm_by_ops(b, range.list(), centred);
  const auto saved = [&](NormSlot slot) {
    const Saved& values = b.node.saved()[slot];
    return values.storage ? values.view().data() : nullptr;
  };
  const auto total = [&](NormSlot slot) {
    return b.wants(slot) ? b.target(slot).view().data() : nullptr;
  };
  // The parameters come first: the operand may be one of them, and must then add to its gradient.
  std::byte* to_scale = total(kScale);
  std::byte* to_bias = total(kBias);
  const GradientRow to_x = b.wants(kOperand) ? b.row(kOperand) : GradientRow{};
  const kernels::Lines lines = range.lines(b.node.layout->sizes);
  kernels::differentiate_norm(
      b.node.dtype,
      {lines.outer, lines.count, centred, saved(kOperand), saved(kScale), saved(kMoments)},
      {b.buffer()->storage->data, to_x.data, to_x.add, to_scale, to_bias});
}
constexpr Rule kNorm{"a normalisation", norm_backward};

}  // namespace

Tensor fused_lines(LineOp op, const Tensor& x, const Dims& dims, bool keepdim) {
  if (!can_fuse(x)) return {};
  // The array kernels sum any strides where they lie, and share one long line among threads.
  if (op <= LineOp::Mean && (!x.layout()->contiguous || x.numel() > kSingleThreaded)) return {};
  const std::optional<DimRange> range = range_of(dims, x.rank());
  if (!range) return {};
  const kernels::Lines lines = range->lines(x.shape());
  if (lines.inner > 1 && lines.count * lines.inner > kLargestSlab) return {};
  if (!x.layout()->contiguous) return fused_lines(op, contiguous(x), dims, keepdim);

  Tensor result = allocate(
      Layout::contiguous(reduces(op) ? range->reduce(x.shape(), keepdim) : x.shape()), x.dtype());
  kernels::run_lines(op, x.dtype(), lines, {result.storage().data, x.view().data()});
  if (records(x)) {
    Node& node = attach(result, kLines, 1, size_t{reads_operand(op)} + size_t{reads_result(op)});
    node.code = static_cast<uint8_t>(op);
    node.reads = range->pack();
    node.edges()[0] = x.edge();
    if (reads_operand(op)) save(node.saved().front(), x);
    if (reads_result(op)) save(node.saved().back(), result);
  }
  return result;
}

Tensor fused_norm(const Tensor& x, int depth, bool centred, const Tensor& scale, const Tensor& bias,
                  double eps) {
  const auto is_row = [](const Tensor& t) { return !t.defined() || t.layout()->plain; };
  if (!can_fuse(x) || !is_row(scale) || !is_row(bias)) return {};
  if (!is_row(x)) return fused_norm(contiguous(x), depth, centred, scale, bias, eps);
  const auto data = [](const Tensor& t) { return t.defined() ? t.view().data() : nullptr; };
  const DimRange range{x.rank() - depth, x.rank()};
  const kernels::Lines lines = range.lines(x.shape());
  Tensor result = allocate(Layout::contiguous(x.shape()), x.dtype());
  const Tensor moments = allocate(Layout::contiguous({2 * lines.outer + 1}), x.dtype());
  Scalar(eps).store(moments.storage().at(2 * lines.outer), x.dtype());
  kernels::run_norm(x.dtype(),
                    {lines.outer, lines.count, centred, data(x), data(scale), data(moments)},
                    data(bias), eps, data(result));
  if (!records(x, scale.defined() ? scale : x, bias.defined() ? bias : x)) return result;
  Node& node = attach(result, kNorm, 3, 3);
  node.code = centred ? 1 : 0;
  node.reads = range.pack();
  node.edges()[kOperand] = x.edge();
  save(node.saved()[kOperand], x);
  save(node.saved()[kMoments], moments);
  if (bias.defined()) node.edges()[kBias] = bias.edge();
  if (scale.defined()) {
    node.edges()[kScale] = scale.edge();
    save(node.saved()[kScale], scale);
  }
  return result;
}

}  // namespace finegrad
