#include "finegrad/ops/reduce.h"

#include <cstring>
#include <numeric>

#include "finegrad/kernels/arrays.h"
#include "finegrad/ops/backward.h"
#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/fused.h"
#include "finegrad/ops/index.h"
#include "finegrad/ops/join.h"
#include "finegrad/ops/memory_order.h"
#include "finegrad/ops/views.h"
#include "finegrad/ops/write.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/observer.h"

namespace finegrad {
namespace {

// The dimensions that a reduction removes, and the shapes that it leaves.
struct Reduced {
  Reduced(std::string_view op, const Tensor& x, const Dims& dims, bool keepdim)
      : mask(dims.empty() ? ~0U : 0) {
    for (const int64_t dim : dims) {
      const unsigned bit = 1U << wrap_dim(op, dim, x.rank());
      if ((mask & bit) != 0) fail(op, ": dimension ", dim, " appears twice in ", dims);
      mask |= bit;
    }
    if (dims.empty() && !keepdim) {
      count = x.numel();
      return;
    }
    Dims with_ones;
    Dims without;
    for (int dim = 0; dim < x.rank(); ++dim) {
      with_ones.push_back(has(dim) ? 1 : x.shape()[dim]);
      if (has(dim)) count *= x.shape()[dim];
      if (!has(dim)) without.push_back(x.shape()[dim]);
    }
    result = Layout::contiguous(keepdim ? with_ones : without);
    kept = without.empty() && !keepdim ? result : Layout::contiguous(with_ones);
  }

  bool has(int dim) const { return (mask >> dim & 1) != 0; }

  unsigned mask;
  int64_t count = 1;  // elements that go into each result
  Layout kept;        // broadcasts against the operand
  Layout result;
};

// In the layout `reduced.kept`, without history.
Tensor reduce(Write write, const Tensor& x, const Reduced& reduced) {
  Tensor result = full(reduced.kept->sizes, identity_of(write, x.dtype()), x.dtype());
  run_combine(write, result.view(), x.view());
  return result;
}

Tensor widened(const Tensor& x) { return is_floating(x.dtype()) ? x : to(x, DType::Int64); }

void sum_backward(Backward& b) { b.add(0, b.grad()); }
constexpr Rule kSum{"sum", sum_backward};

Tensor sum_over(const Tensor& x, const Reduced& reduced) {
  const Tensor result = reduce(Write::Sum, widened(x), reduced);
  if (records(x)) attach(result, kSum, 1, 0).edges()[0] = x.edge();
  return relabel(result, reduced.result);
}

void extreme_backward(Backward& b) {
  const Tensor is_extreme = to(b.saved(0) == b.saved(1), b.node.dtype);
  const Tensor ties = zeros(b.node.layout->sizes, b.node.dtype);
  run_combine(Write::Sum, ties.view(), is_extreme.view());
  b.add(0, b.grad() / ties * is_extreme);
}
constexpr Rule kExtreme{"amax", extreme_backward};

Tensor extreme(std::string_view op, Write write, const Tensor& x, const Dims& dims, bool keepdim) {
  const Reduced reduced(op, x, dims, keepdim);
  if (reduced.count == 0) fail<IndexError>(op, ": nothing to reduce in shape ", x.shape());
  const Tensor result = reduce(write, x, reduced);
  if (records(x)) {
    Node& node = attach(result, kExtreme, 1, 2);
    node.edges()[0] = x.edge();
    save(node.saved()[0], x);
    save(node.saved()[1], result);
  }
  return relabel(result, reduced.result);
}

Tensor logical(std::string_view op, Write write, const Tensor& x, const Dims& dims, bool keepdim) {
  const Tensor flags = to(x, DType::Bool);
  if (dims.empty() && !keepdim && !is_tracing() && flags.layout()->contiguous && x.numel() > 0) {
    const bool decisive = write == Write::Max;
    const bool found = std::memchr(flags.view().data(), decisive ? 1 : 0, x.numel()) != nullptr;
    return constant(found == decisive, DType::Bool);
  }
  const Reduced reduced(op, x, dims, keepdim);
  return relabel(reduce(write, flags, reduced), reduced.result);
}

// With the reduced dimensions flattened into a last one.
Tensor as_rows(const Tensor& x, const Reduced& reduced) {
  Dims order;
  Dims shape;
  for (const bool last : {false, true}) {
    for (int dim = 0; dim < x.rank(); ++dim) {
      if (reduced.has(dim) != last) continue;
      order.push_back(dim);
      if (!last) shape.push_back(x.shape()[dim]);
    }
  }
  shape.push_back(reduced.count);
  return reshape(permute(x, order), shape);
}

// A kernel that works along the last dimension.
class RowRoutine final : public Routine {
 public:
  using Kernel = void (*)(Write, const Array&, const Array&);
  RowRoutine(std::string_view name, Kernel kernel, Write write)
      : name_(name), kernel_(kernel), write_(write) {}

  std::string_view name() const override { return name_; }
  void run(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    kernel_(write_, outputs[0], inputs[0]);
  }

 private:
  std::string_view name_;
  Kernel kernel_;
  Write write_;
};

Tensor find(const std::shared_ptr<const Routine>& routine, const Tensor& x,
            std::optional<int64_t> dim, bool keepdim) {
  const Reduced reduced(routine->name(), x, dim ? Dims{*dim} : Dims{}, keepdim);
  if (reduced.count == 0) {
    fail<IndexError>(routine->name(), ": nothing to search in shape ", x.shape());
  }
  // Positions have no gradient to stop, so this is no `detach` for `Portable` to count.
  const Tensor values(Root::make(Ref(&x.storage())), x.layout(), x.offset());
  const Tensor rows = x.rank() == 1 ? values : as_rows(values, reduced);
  const OutputSpec spec{rows.layout().without(rows.rank() - 1)->sizes, DType::Int64};
  return relabel(run_routine(routine, {&spec, 1}, {&rows, 1})[0], reduced.result);
}

void cumsum_backward(Backward& b) { b.add(0, flip(cumsum(flip(b.grad(), {-1}), -1), {-1})); }
constexpr Rule kCumsum{"cumsum", cumsum_backward};

}  // namespace

Tensor sum(const Tensor& x, const Dims& dims, bool keepdim) {
  const Observed observed("sum");
  FINEGRAD_NOTE_CALLER();
  if (Tensor fused = fused_lines(LineOp::Sum, x, dims, keepdim); fused.defined()) return fused;
  return sum_over(x, Reduced("sum", x, dims, keepdim));
}

Tensor mean(const Tensor& x, const Dims& dims, bool keepdim) {
  const Observed observed("mean");
  FINEGRAD_NOTE_CALLER();
  if (!is_floating(x.dtype())) fail("mean: expected floating point, got ", name_of(x.dtype()));
  if (Tensor fused = fused_lines(LineOp::Mean, x, dims, keepdim); fused.defined()) return fused;
  const Reduced reduced("mean", x, dims, keepdim);
  return sum_over(x, reduced) / reduced.count;
}

Tensor prod(const Tensor& x, const Dims& dims, bool keepdim) {
  const Observed observed("prod");
  const Reduced reduced("prod", x, dims, keepdim);
  if (!records(x)) return relabel(reduce(Write::Product, widened(x), reduced), reduced.result);
  if (reduced.count == 0) return sum_over(x, reduced) + 1;
  // A tree of multiplications has right derivatives of every order, at zeros too.
  Tensor rows = as_rows(x, reduced);
  for (int64_t count = reduced.count; count > 1; count = rows.shape().back()) {
    const int64_t half = count / 2;
    const Tensor halves[] = {narrow(rows, -1, 0, half) * narrow(rows, -1, half, half),
                             narrow(rows, -1, 2 * half, count % 2)};
    rows = count % 2 == 0 ? halves[0] : cat(halves, -1);
  }
  return relabel(clone(reshape(rows, {reduced.result->numel})), reduced.result);
}

Tensor amax(const Tensor& x, const Dims& dims, bool keepdim) {
  const Observed observed("amax");
  return extreme("amax", Write::Max, x, dims, keepdim);
}

Tensor amin(const Tensor& x, const Dims& dims, bool keepdim) {
  const Observed observed("amin");
  return extreme("amin", Write::Min, x, dims, keepdim);
}

Tensor any(const Tensor& x, const Dims& dims, bool keepdim) {
  return logical("any", Write::Max, x, dims, keepdim);
}

Tensor all(const Tensor& x, const Dims& dims, bool keepdim) {
  return logical("all", Write::Min, x, dims, keepdim);
}

Tensor argmax(const Tensor& x, std::optional<int64_t> dim, bool keepdim) {
  static const auto routine =
      std::make_shared<RowRoutine>("argmax", kernels::find_extreme, Write::Max);
  return find(routine, x, dim, keepdim);
}

Tensor argmin(const Tensor& x, std::optional<int64_t> dim, bool keepdim) {
  static const auto routine =
      std::make_shared<RowRoutine>("argmin", kernels::find_extreme, Write::Min);
  return find(routine, x, dim, keepdim);
}

Tensor cumsum(const Tensor& x, int64_t dim) {
  static const auto routine = std::make_shared<RowRoutine>("cumsum", kernels::scan, Write::Sum);
  const int along = wrap_dim("cumsum", dim, x.rank());
  if (x.rank() == 0) return clone(widened(x));
  const Tensor rows = transpose(widened(x), along, -1);
  const OutputSpec spec{rows.shape(), rows.dtype()};
  const Tensor result = run_routine(routine, {&spec, 1}, {&rows, 1})[0];
  if (records(rows)) attach(result, kCumsum, 1, 0).edges()[0] = rows.edge();
  return contiguous(relabel_transposed(result, along, -1));
}

Tensor flip(const Tensor& x, const Dims& dims) {
  const Reduced flipped("flip", x, dims, true);
  if (dims.empty() || x.rank() == 0) return clone(x);
  Tensor result = x;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (!flipped.has(dim)) continue;
    std::vector<int64_t> backwards(x.shape()[dim]);
    std::iota(backwards.rbegin(), backwards.rend(), 0);
    result =
        index_select(result, dim, from_bytes(backwards.data(), {x.shape()[dim]}, DType::Int64));
  }
  return result;
}

}  // namespace finegrad
