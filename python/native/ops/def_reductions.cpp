// The rows that reduce, scan or sort along dimensions.
#include "finegrad/ops/compose.h"
#include "finegrad/ops/cumprod.h"
#include "finegrad/ops/ordering.h"
#include "finegrad/ops/statistics.h"
#include "native/ops/table.h"
#include "native/ops/warning.h"

namespace finegrad::python {
namespace {

using MaybeDType = std::optional<DType>;

// Runs `reduce` on the values in `dtype`, if one is given, and gives the result in it too.
template <class F>
Tensor in_dtype(In x, MaybeDType dtype, const F& reduce) {
  return dtype ? to(reduce(to(x, *dtype)), *dtype) : reduce(x);
}

template <auto kReduce>
Tensor typed(In x, const Axes& dims, bool keepdim, MaybeDType dtype) {
  return in_dtype(x, dtype, [&](In values) { return kReduce(values, dims, keepdim); });
}

template <auto kReduce>
Tensor untyped(In x, const Axes& dims, bool keepdim) {
  return kReduce(x, dims, keepdim);
}

template <auto kReduce>
Tensor whole(In x) {
  return kReduce(x, {}, false);
}

template <auto kFind>
Tensor position_of(In x, std::optional<int64_t> dim, bool keepdim) {
  return x.dtype() == DType::Bool ? Tensor() : kFind(x, dim, keepdim);
}

template <auto kScan>
Tensor along(In x, int64_t dim, MaybeDType dtype) {
  return in_dtype(x, dtype, [&](In values) { return kScan(values, dim); });
}

// Without a `dim`, PyTorch warns and chooses one by the rank.
template <auto kScan, const std::string_view& kName>
Tensor functional(In x, std::optional<int64_t> dim, int64_t level, MaybeDType dtype) {
  if (dim) return along<kScan>(x, *dim, dtype);
  static const std::string warning =
      "Implicit dimension choice for " + std::string(kName) +
      " has been deprecated. Change the call to include dim=X as an argument.";
  Tensor result = along<kScan>(x, x.rank() == 2 || x.rank() > 3 ? 1 : 0, dtype);
  warn_as_pytorch(warning, level - 1);
  return result;
}

template <auto kScan, const std::string_view& kName>
void def_functional() {
  def("F." + std::string(kName), "input, dim=None, _stacklevel=3, dtype=None",
      functional<kScan, kName>);
}

constexpr std::string_view kSoftmax = "softmax", kLogSoftmax = "log_softmax", kSoftmin = "softmin";

Tensor softmin(In x, int64_t dim) { return softmax(-x, dim); }

template <auto kSpread>
void def_spread(std::string_view name) {
  def(name, "input, dim=None, unbiased=True, keepdim=False",
      [](In x, const Axes& dims, bool unbiased, bool keepdim) {
        return kSpread(x, dims, unbiased ? 1 : 0, keepdim);
      });
  def(name, "input, unbiased",
      [](In x, bool unbiased) { return kSpread(x, {}, unbiased ? 1 : 0, false); });
  def(name, "input, dim=None, *, correction, keepdim=False",
      [](In x, const Axes& dims, std::optional<double> correction, bool keepdim) {
        return kSpread(x, dims, correction.value_or(1), keepdim);
      });
}

template <auto kSpread>
std::pair<Tensor, Tensor> with_mean(In x, const Axes& dims, bool unbiased, bool keepdim) {
  return {kSpread(x, dims, unbiased ? 1 : 0, keepdim), mean(x, dims, keepdim)};
}

Tensor nansum(In x, const Axes& dims, bool keepdim) {
  return sum(where(isnan(x), false, x), dims, keepdim);
}

template <auto kWhole, auto kAlong, Op kOp>
void def_extreme(std::string_view name) {
  def(name, "input", whole<kWhole>);
  def(name, "input, other", [](In x, In y) { return apply(kOp, x, y); });
  def(name, "input, dim, keepdim=False", kAlong, Trait::NamedTuple);
}

Tensor norm(In x, PyObject* order, const Axes& dims, bool keepdim) {
  double number = 2;
  std::string_view name;
  const bool is_known = order == Py_None || parse(order, number) ||
                        (parse(order, name) && name == "fro" && dims.size() <= 2);
  return is_known ? vector_norm(x, number, dims, keepdim) : Tensor();
}

// Over two dimensions, an order that is given names a matrix norm.
Tensor linalg_norm(In x, std::optional<double> order, const Axes& dims, bool keepdim) {
  const int reduced = dims.empty() ? x.rank() : dims.size();
  if (order ? reduced != 1 : dims.size() > 2) return {};
  return vector_norm(x, order.value_or(2), dims, keepdim);
}

void def_primitive() {
  def("sum", "input, dim=None, keepdim=False, *, dtype=None", typed<sum>);
  def("mean", "input, dim=None, keepdim=False, *, dtype=None", typed<mean>);
  def("prod", "input, *, dtype=None",
      [](In x, MaybeDType dtype) { return typed<prod>(x, {}, false, dtype); });
  def("prod", "input, dim, keepdim=False, *, dtype=None",
      [](In x, int64_t dim, bool keepdim, MaybeDType dtype) {
        return typed<prod>(x, {{dim}}, keepdim, dtype);
      });
  def("amax", "input, dim=None, keepdim=False", untyped<amax>);
  def("amin", "input, dim=None, keepdim=False", untyped<amin>);
  def("any", "input, dim=None, keepdim=False", untyped<any>);
  def("all", "input, dim=None, keepdim=False", untyped<all>);
  def("_is_all_true", "input", [](In x) { return x.dtype() == DType::Bool ? all(x) : Tensor(); });
  def("count_nonzero", "input, dim=None", [](In x, const Axes& dims) { return sum(x != 0, dims); });
  def("argmax", "input, dim=None, keepdim=False", position_of<argmax>);
  def("argmin", "input, dim=None, keepdim=False", position_of<argmin>);
  def_extreme<amax, max_along, Op::Maximum>("max");
  def_extreme<amin, min_along, Op::Minimum>("min");
}

void def_statistics() {
  def_spread<variance>("var");
  def_spread<standard_deviation>("std");
  const std::string_view spread = "input, dim=None, unbiased=True, keepdim=False";
  def("torch.var_mean", spread, with_mean<variance>);
  def("torch.std_mean", spread, with_mean<standard_deviation>);
  def("nansum", "input, dim=None, keepdim=False", nansum);
  def("torch.cdist", "x1, x2, p=2.0, ~compute_mode='use_mm_for_euclid_dist_if_necessary'", cdist);
  def("torch.norm", "input, p='fro', dim=None, keepdim=False, ~out=None, ~dtype=None", norm);
  def(".norm", "self, p='fro', dim=None, keepdim=False, ~dtype=None", norm);
  def("linalg.norm", "input, ord=None, dim=None, keepdim=False", linalg_norm);
  def("linalg.vector_norm", "x, ord=2, dim=None, keepdim=False, *, ~dtype=None",
      [](In x, double order, const Axes& dims, bool keepdim) {
        return vector_norm(x, order, dims, keepdim);
      });
  def("dist", "input, other, p=2", [](In x, In y, double p) { return vector_norm(x - y, p); });
  def("F.pairwise_distance", "x1, x2, p=2.0, eps=1e-6, keepdim=False",
      [](In x, In y, double p, double eps, bool keepdim) {
        return vector_norm(x - y + eps, p, {-1}, keepdim);
      });
  def("logsumexp special.logsumexp", "input, dim, keepdim=False",
      [](In x, const Axes& dims, bool keepdim) {
        return dims.empty() ? Tensor() : logsumexp(x, dims, keepdim);
      });
}

void def_scans() {
  def("softmax special.softmax", "input, dim, dtype=None", along<softmax>);
  def("log_softmax special.log_softmax", "input, dim, dtype=None", along<log_softmax>);
  def_functional<softmax, kSoftmax>();
  def_functional<log_softmax, kLogSoftmax>();
  def_functional<softmin, kSoftmin>();
  def("cumsum", "input, dim, *, dtype=None", along<cumsum>, Trait::HasInPlace);
  def("cumprod", "input, dim, *, dtype=None", along<cumprod>);
  def(
      "sort", "input, dim=-1, descending=False, *, stable=False",
      [](In x, int64_t dim, bool descending, bool) { return sort(x, dim, descending); },
      Trait::NamedTuple);
  def("argsort", "input, dim=-1, descending=False, *, stable=False",
      [](In x, int64_t dim, bool descending, bool) { return argsort(x, dim, descending); });
  def("torch.searchsorted", "sorted_sequence, input, *, right=False", searchsorted);
  def("torch.bucketize", "input, boundaries, *, right=False",
      [](In x, In bounds, bool right) { return searchsorted(bounds, x, right); });
  def("cummax", "input, dim", cummax, Trait::NamedTuple);
  def("cummin", "input, dim", cummin, Trait::NamedTuple);
  def("topk", "input, k, dim=-1, largest=True, ~sorted=True", topk, Trait::NamedTuple);
}

}  // namespace

void def_reductions() {
  def_primitive();
  def_statistics();
  def_scans();
}

}  // namespace finegrad::python
