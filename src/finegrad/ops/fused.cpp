// Each rule runs its kernel, or the same formula as ops if the sweep creates a graph.
#include "finegrad/ops/fused.h"

#include <array>
#include <cstring>

#include "finegrad/kernels/arrays.h"
#include "finegrad/ops/backward.h"
#include "finegrad/ops/compose.h"
#include "finegrad/tensor/observer.h"
#include "finegrad/trace/portable.h"

namespace finegrad {
namespace {

// Lines whose elements are apart must stay in the cache from one pass to the next.
constexpr int64_t kLargestSlab = 16384;
// From this many elements on, a plan gains less from batching than it loses by more passes.
constexpr int64_t kSmallestTraced = 32768;

// The memory of a kernel's arguments, outputs first. It is null for one that is absent.
using Data = std::array<std::byte*, 7>;
using Views = std::array<View, 7>;

// A kernel in a trace. A plan may lay its arguments out in any way, and it needs them contiguous.
template <class Kernel>
class Fused final : public Routine {
 public:
  Fused(std::vector<size_t> places, const Kernel& kernel)
      : places_(std::move(places)), kernel_(kernel) {}

  std::string_view name() const override { return "lines"; }

  void run(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    const Untraced untraced;
    std::vector<Tensor> copies(places_.size());
    Data data{};
    for (size_t i = 0; i < places_.size(); ++i) {
      const Array& array = i < outputs.size() ? outputs[i] : inputs[i - outputs.size()];
      data[places_[i]] = array.data;
      if (array.layout->contiguous) continue;
      copies[i] = allocate(Layout::contiguous(array.layout->sizes), array.dtype);
      data[places_[i]] = copies[i].storage().data;
      if (i >= outputs.size()) kernels::map(Op::Copy, copies[i].view().array(), {&array, 1});
    }
    kernel_(data);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!copies[i].defined()) continue;
      const Array result = copies[i].view().array();
      kernels::map(Op::Copy, outputs[i], {&result, 1});
    }
  }

 private:
  std::vector<size_t> places_;  // of the arguments that are present
  Kernel kernel_;
};

// The first `outputs` of `views` are written. A trace keeps `kernel`.
template <class Kernel>
void run_kernel(size_t outputs, const Views& views, const Kernel& kernel) {
  Data data{};
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i].storage != nullptr) data[i] = views[i].data();
  }
  const Observed op("reduce");
  kernel(data);
  if (op) op.notes(std::span(views).first(outputs), std::span(views).subspan(outputs));
  if (!is_tracing()) return;
  std::vector<size_t> places;
  std::vector<View> sides[2];
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i].storage == nullptr) continue;
    places.push_back(i);
    sides[i < outputs ? 0 : 1].push_back(views[i]);
  }
  trace_call(std::make_shared<Fused<Kernel>>(std::move(places), kernel), sides[0], sides[1]);
}

// Where a kernel puts the gradient of a contiguous operand, if that is wanted.
struct Target {
  View view;
  bool add = false;
  Tensor apart;  // in a trace a routine only writes, so what it gives may be added afterwards

  Target(const Backward& b, size_t operand) {
    if (!b.wants(operand)) return;
    const Edge& edge = b.edge(operand);
    const Ref<Root>& total = b.sweep.buffers[b.target_slot(operand)];
    if (b.sweep.recorded) {
      apart = allocate(Layout::contiguous(edge.layout->sizes), b.node.dtype);
      view = apart.view();
    } else {
      add = b.row(operand).add;
      view = {total->storage.get(), edge.layout.get(), edge.offset};
    }
  }

  void deliver(const Backward& b, size_t operand) const {
    if (!apart.defined()) return;
    Ref<Root>& total = b.sweep.buffers[b.target_slot(operand)];
    if (total || apart.numel() != b.edge(operand).node->size) return b.add(operand, apart);
    total = Ref(&apart.root());
  }
};

View view_of(const Tensor& x) { return x.defined() ? x.view() : View(); }
View grad_view(const Backward& b) { return {b.buffer()->storage.get(), b.node.layout.get(), 0}; }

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
  if (is_tracing() && Portable::current()) return false;
  return x.numel() >= (is_tracing() ? kSmallestTraced : 1) && is_floating(x.dtype()) &&
         !x.layout()->shift.amount;
}

bool reads_operand(LineOp op) { return op >= LineOp::Squares && op <= LineOp::LogSumExp; }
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
    case LineOp::Squares:
      return 2 * g * x;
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
  if (b.sweep.create_graph) return b.add(0, line_gradient(b, op, range));
  const Target target(b, 0);
  run_kernel(1,
             {target.view, reads_operand(op) ? b.node.saved().front().view() : View(),
              reads_result(op) ? b.node.saved().back().view() : View(), grad_view(b)},
             [op, dtype = b.node.dtype, lines = range.lines(b.edge(0).layout->sizes),
              add = target.add](const Data& data) {
               kernels::differentiate_lines(op, dtype, lines,
                                            {data[0], data[1], data[2], data[3], add});
             });
  target.deliver(b, 0);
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
  if (b.sweep.create_graph) return add_norm_by_ops(b, range.list(), centred);
  // The parameters come first: the operand may be one of them, and must then add to its gradient.
  const Target scale(b, kScale);
  const Target bias(b, kBias);
  const Target x(b, kOperand);
  const std::span<Saved> saved = b.node.saved();
  run_kernel(3,
             {x.view, scale.view, bias.view, grad_view(b), saved[kOperand].view(),
              saved[kScale].view(), saved[kMoments].view()},
             [centred, dtype = b.node.dtype, lines = range.lines(b.node.layout->sizes),
              adds = std::array{x.add, scale.add, bias.add}](const Data& data) {
               for (const NormSlot slot : {kScale, kBias}) {
                 if (data[slot] == nullptr || adds[slot]) continue;
                 std::memset(data[slot], 0, lines.count * size_of(dtype));
               }
               kernels::differentiate_norm(
                   dtype, {lines.outer, lines.count, centred, data[4], data[5], data[6]},
                   {data[3], data[kOperand], adds[kOperand], data[kScale], data[kBias]});
             });
  x.deliver(b, kOperand);
  scale.deliver(b, kScale);
  bias.deliver(b, kBias);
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
  run_kernel(1, {result.view(), x.view()}, [op, dtype = x.dtype(), lines](const Data& data) {
    kernels::run_lines(op, dtype, lines, {data[0], data[1]});
  });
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
  const DimRange range{x.rank() - depth, x.rank()};
  const kernels::Lines lines = range.lines(x.shape());
  Tensor result = allocate(Layout::contiguous(x.shape()), x.dtype());
  const Tensor moments = allocate(Layout::contiguous({2 * lines.outer + 1}), x.dtype());
  run_kernel(2, {result.view(), moments.view(), x.view(), view_of(scale), view_of(bias)},
             [centred, dtype = x.dtype(), lines, eps](const Data& data) {
               Scalar(eps).store(data[1] + 2 * lines.outer * size_of(dtype), dtype);
               kernels::run_norm(dtype,
                                 {lines.outer, lines.count, centred, data[2], data[3], data[1]},
                                 data[4], eps, data[0]);
             });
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
