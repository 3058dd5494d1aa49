#include "finegrad/ops/elementwise.h"

#include "finegrad/kernels/rows.h"
#include "finegrad/ops/backward.h"
#include "finegrad/ops/compose.h"
#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise_backward.h"
#include "finegrad/ops/memory_order.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/observer.h"
#include "finegrad/tensor/storage_block.h"

namespace finegrad {
namespace {

// The dtype in which `op` computes on operands that meet in `dtype`.
DType compute_type(Op op, DType dtype) {
  const Domain domain = info(op).domain;
  if (is_floating(dtype) && domain != Domain::Bits) return dtype;
  if (domain == Domain::Real) return modes.default_float;
  if (is_floating(dtype) || (domain == Domain::Number && dtype == DType::Bool)) {
    fail(info(op).name, ": not defined for ", name_of(dtype), " tensors");
  }
  return dtype;
}

// The result follows, as PyTorch's does, the order in memory of the first operand of its shape.
Layout result_layout(std::string_view op, std::span<const Tensor* const> operands) {
  const Layout& first = operands[0]->layout();
  const auto fits = [&](const Tensor* x) { return broadcasts_to(x->shape(), first->sizes); };
  if (operands.size() == 1 ||
      (std::ranges::all_of(operands.subspan(1), fits) && !first->may_overlap())) {
    return Layout::dense_like(first);
  }
  Dims shape = operands[0]->shape();
  for (const Tensor* x : operands.subspan(1)) shape = broadcast_shapes(op, shape, x->shape());
  for (const Tensor* x : operands) {
    if (x->shape() == shape && !x->layout()->may_overlap()) return Layout::dense_like(x->layout());
  }
  return Layout::contiguous(shape);
}

Tensor map_strided(Op op, DType dtype, std::initializer_list<const Tensor*> operands) {
  Tensor result = allocate(result_layout(info(op).name, operands), dtype);
  View views[3];
  std::ranges::transform(operands, views, &Tensor::view);
  run_map(op, result.view(), {views, operands.size()});
  return result;
}

DType output_type(Op op, DType dtype) {
  return info(op).domain == Domain::Test ? DType::Bool : dtype;
}

// Any shapes and strides, traced or not.
template <int kArity>
[[gnu::noinline]] Tensor strided(Op op, const Tensor& x, const Tensor& y) {
  const DType dtype = output_type(op, x.dtype());
  Tensor result = kArity == 1 ? map_strided(op, dtype, {&x}) : map_strided(op, dtype, {&x, &y});
  if (!records(x, y)) return result;
  Root& root = result.root();
  root.node = elementwise_node<kArity>(op, *root.storage, result.layout(), x, y);
  if (root.node && recorder != nullptr) root.node->site = recorder->site();
  return result;
}

// Both operands have the dtype in which `op` computes. Nearly every op of a loop ends here, on
// short rows or single numbers, so all that those need is inlined.
template <int kArity>
[[gnu::always_inline]] inline Tensor compute_as(DType dtype, Op op, const Tensor& x,
                                                const Tensor& y) {
  if (recorder != nullptr) return strided<kArity>(op, x, y);
  const LayoutData& left = *x.layout();
  const LayoutData& right = *y.layout();
  unsigned uniform = 0;
  if (kArity == 2 && &left != &right) {
    if (right.numel == 1 && right.rank() <= left.rank()) {
      uniform = 2;
    } else if (left.numel == 1 && left.rank() <= right.rank()) {
      uniform = 1;
    } else if (!right.contiguous || !(left.sizes == right.sizes)) {
      return strided<kArity>(op, x, y);
    }
  }
  const Layout& layout = (uniform == 1 ? y : x).layout();
  const int64_t count = layout->numel;
  if (!layout->plain || count > kSingleThreaded) return strided<kArity>(op, x, y);

  const int64_t item = size_of(dtype);
  Ref<Storage> storage = make_storage(output_type(op, dtype), count);
  kernels::active.map[static_cast<int>(op)][static_cast<int>(dtype)](
      storage->data, x.storage().data + x.offset() * item,
      kArity == 2 ? y.storage().data + y.offset() * item : nullptr, nullptr, count, uniform);
  Ref<Node> node = modes.grad_enabled && (x.requires_grad() || y.requires_grad())
                       ? elementwise_node<kArity>(op, *storage, layout, x, y)
                       : Ref<Node>();
  return {make_root(std::move(storage), std::move(node), 0), layout};
}

template <int kArity>
[[gnu::flatten, gnu::noinline]] Tensor compute_any(Op op, const Tensor& x, const Tensor& y) {
  return compute_as<kArity>(x.dtype(), op, x, y);
}

template <int kArity>
[[gnu::cold, gnu::noinline]] Tensor compute_observed(Op op, const Tensor& x, const Tensor& y) {
  const Observed observed(info(op).name);
  Tensor result;
  {
    const Unobserved kernel;
    result = compute_any<kArity>(op, x, y);
  }
  observed.notes(result, x, y);
  if (result.requires_grad()) observer->made(*result.root().node);
  return result;
}

// With the usual dtype as a constant, allocating the result need not wait for the operand's.
template <int kArity>
[[gnu::always_inline]] inline Tensor compute(Op op, const Tensor& x, const Tensor& y) {
  if (observer != nullptr) return compute_observed<kArity>(op, x, y);
  if (x.dtype() != DType::Float32) return compute_any<kArity>(op, x, y);
  return compute_as<kArity>(DType::Float32, op, x, y);
}

[[gnu::flatten, gnu::noinline]] Tensor unary(Op op, const Tensor& x) {
  return compute<1>(op, x, x);
}
[[gnu::flatten, gnu::noinline]] Tensor binary(Op op, const Tensor& x, const Tensor& y) {
  return compute<2>(op, x, y);
}

[[gnu::noinline]] Tensor promoted(Op op, const Tensor& x, const Tensor& y) {
  const DType dtype = compute_type(op, result_type(x, y));
  return binary(op, to(x, dtype), to(y, dtype));
}

[[gnu::noinline]] Tensor promoted(Op op, const Tensor& x) {
  return unary(op, to(x, compute_type(op, x.dtype())));
}

[[gnu::noinline]] Tensor promoted(Op op, const Tensor& x, Scalar y) {
  const DType dtype = compute_type(op, result_type(x, y));
  if (is_floating(dtype)) return apply(op, to(x, dtype), y);
  return binary(op, to(x, dtype), constant(y, dtype));
}

[[gnu::noinline]] Tensor promoted(Op op, Scalar x, const Tensor& y) {
  const DType dtype = compute_type(op, result_type(y, x));
  return binary(op, constant(x, dtype), to(y, dtype));
}

// `constant` for a floating-point dtype, without a call unless there is a trace.
Tensor real_constant(Scalar value, DType dtype) {
  if (recorder != nullptr) return constant(value, dtype);
  Ref<Storage> storage = make_storage(dtype, 1);
  dtype == DType::Float32 ? value.store(storage->data, DType::Float32)
                          : value.store(storage->data, DType::Float64);
  return {make_root(std::move(storage), {}, 0), Layout()};
}

bool computes_in(Op op, DType dtype) {
  return is_floating(dtype) && info(op).domain != Domain::Bits;
}

// The exponents that PyTorch computes without `pow`; undefined for the others.
[[gnu::noinline]] Tensor simple_power(const Tensor& x, double exponent) {
  if (exponent == 2) return unary(Op::Square, x);
  if (exponent == 3) return binary(Op::Mul, unary(Op::Square, x), x);
  if (exponent == 0.5) return unary(Op::Sqrt, x);
  if (exponent == -0.5) return unary(Op::Rsqrt, x);
  if (exponent == -1) return unary(Op::Reciprocal, x);
  return {};
}

void check_divisor_as(DType dtype, Op op, const Tensor& y) {
  if (!is_floating(dtype))
    expect(static_cast<bool>(all(to(y, dtype))), info(op).name, "a divisor", "zero");
}

void where_backward(Backward& b) {
  const Tensor condition = b.saved(0);
  if (b.wants(0)) b.add(0, where(condition, b.grad(), 0));
  if (b.wants(1)) b.add(1, where(condition, 0, b.grad()));
}
constexpr Rule kWhere{"where", where_backward};

}  // namespace

DType result_type(const Tensor& x, const Tensor& y) {
  if ((x.rank() == 0) == (y.rank() == 0)) return std::max(x.dtype(), y.dtype());
  const DType number = (x.rank() == 0 ? x : y).dtype();
  const DType array = (x.rank() == 0 ? y : x).dtype();
  return category(number) > category(array) ? number : array;
}

DType result_type(const Tensor& x, Scalar y) {
  if (category(y.dtype()) <= category(x.dtype())) return x.dtype();
  return is_floating(y.dtype()) ? modes.default_float : DType::Int64;
}

void check_divisor(Op op, const Tensor& x, const Tensor& y) {
  check_divisor_as(result_type(x, y), op, y);
}

void check_divisor(Op op, Scalar x, const Tensor& y) { check_divisor_as(result_type(y, x), op, y); }

void check_divisor(Op op, const Tensor& x, Scalar y) {
  const DType dtype = result_type(x, y);
  if (!is_floating(dtype))
    expect(checked(info(op).name, y, dtype).as<bool>(), info(op).name, "a divisor", "zero");
}

[[gnu::flatten]] Tensor apply(Op op, const Tensor& x) {
  FINEGRAD_NOTE_CALLER();
  return computes_in(op, x.dtype()) ? compute<1>(op, x, x) : promoted(op, x);
}

[[gnu::flatten]] Tensor apply(Op op, const Tensor& x, const Tensor& y) {
  FINEGRAD_NOTE_CALLER();
  return x.dtype() == y.dtype() && computes_in(op, x.dtype()) ? compute<2>(op, x, y)
                                                              : promoted(op, x, y);
}

[[gnu::flatten]] Tensor apply(Op op, const Tensor& x, Scalar y) {
  FINEGRAD_NOTE_CALLER();
  if (!computes_in(op, x.dtype())) return promoted(op, x, y);
  if (op == Op::Pow) {
    if (Tensor power = simple_power(x, y.as<double>()); power.defined()) return power;
  }
  return binary(op, x, real_constant(y, x.dtype()));
}

[[gnu::flatten]] Tensor apply(Op op, Scalar x, const Tensor& y) {
  FINEGRAD_NOTE_CALLER();
  if (!computes_in(op, y.dtype())) return promoted(op, x, y);
  return binary(op, real_constant(x, y.dtype()), y);
}

Tensor to(const Tensor& x, DType dtype) {
  return x.dtype() == dtype ? x : copy_as(x, Layout::dense_like(x.layout()), dtype);
}

Tensor clone(const Tensor& x) { return copy_as(x, Layout::dense_like(x.layout()), x.dtype()); }

Tensor contiguous(const Tensor& x) {
  return x.layout()->contiguous ? x : copy_as(x, Layout::contiguous(x.shape()), x.dtype());
}

Tensor where(const Tensor& condition, const Tensor& x, const Tensor& y) {
  FINEGRAD_NOTE_CALLER();
  if (condition.dtype() != DType::Bool) {
    fail("where: expected a bool condition, got ", name_of(condition.dtype()));
  }
  const DType dtype = result_type(x, y);
  const Tensor taken = to(x, dtype);
  const Tensor other = to(y, dtype);
  Tensor result = map_strided(Op::Where, dtype, {&condition, &taken, &other});
  if (records(taken, other)) {
    Node& node = attach(result, kWhere, 2, 1);
    node.edges()[0] = taken.edge();
    node.edges()[1] = other.edge();
    save(node.saved()[0], condition);
  }
  return result;
}

Tensor where(const Tensor& condition, const Tensor& x, Scalar y) {
  return where(condition, x, constant(y, result_type(x, y)));
}

Tensor where(const Tensor& condition, Scalar x, const Tensor& y) {
  return where(condition, constant(x, result_type(y, x)), y);
}

}  // namespace finegrad
