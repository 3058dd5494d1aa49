// The rows that draw random numbers. Each follows PyTorch's own recipe, so a seed gives the same
// results. Only the plain numbers come from PyTorch, and what is done with them is native.
#include <cmath>

#include "finegrad/ops/compose.h"
#include "finegrad/ops/indexed.h"
#include "finegrad/ops/statistics.h"
#include "native/ops/draw.h"
#include "native/ops/table.h"

namespace finegrad::python {
namespace {

using MaybeDType = std::optional<DType>;

constexpr Distribution kUniform{Law::Uniform};
constexpr Distribution kNormal{Law::Normal};
constexpr Distribution kExponential{Law::Exponential, 1};

constexpr const char* kOptions =
    "~generator=None, dtype=None, ~layout=torch.strided, ~device=None, ~requires_grad=False, "
    "~pin_memory=False";

// PyTorch gives a sample of such a tensor a history, with gradients of zero.
bool is_recorded(In x) { return modes.grad_enabled && x.requires_grad(); }

// Whether `empty_like` gives a contiguous tensor, which PyTorch fills in row-major order.
bool is_like_contiguous(In x) {
  return x.layout()->contiguous || Layout::dense_like(x.layout())->contiguous;
}

// Whether a sample that depends on `x` is worth composing.
bool suits(In x) {
  return can_draw() && is_floating(x.dtype()) && x.numel() > 0 && x.numel() <= kMostComposed;
}

Tensor floats(const Distribution& distribution, const Dims& shape, DType dtype) {
  return can_draw() && is_floating(dtype) ? draw(distribution, shape, dtype) : Tensor();
}

template <Law kLaw>
Tensor standard(const Dims& shape, MaybeDType dtype) {
  return floats({kLaw}, shape, dtype.value_or(modes.default_float));
}

template <Law kLaw>
void def_standard(const std::string& name) {
  def("torch." + name, std::string("*size, ") + kOptions, standard<kLaw>);
  def("torch." + name + "_like",
      std::string("input, *, ") + kOptions + ", ~memory_format=torch.preserve_format",
      [](In x, MaybeDType dtype) {
        if (!is_like_contiguous(x)) return Tensor();
        return standard<kLaw>(x.shape(), dtype.value_or(x.dtype()));
      });
}

Tensor integers(int64_t low, int64_t high, const Dims& shape, MaybeDType dtype) {
  constexpr int64_t kExact = int64_t{1} << 53;  // in a double
  if (!can_draw() || dtype.value_or(DType::Int64) != DType::Int64 || low < -kExact || high > kExact)
    return {};
  return draw({Law::Integers, static_cast<double>(low), static_cast<double>(high)}, shape,
              DType::Int64);
}

// The new values of a tensor that is filled in place.
Tensor refilled(In x, const Distribution& distribution) {
  if (x.requires_grad() || !x.layout()->contiguous) return {};
  return floats(distribution, x.shape(), x.dtype());
}

Tensor normal(Operand mean, Operand deviation) {
  const Tensor* model = mean.tensor != nullptr ? mean.tensor : deviation.tensor;
  if (model == nullptr || !suits(*model) || is_recorded(*model)) return {};
  const auto like = [&](In x) {
    return x.dtype() == model->dtype() && x.shape() == model->shape();
  };
  if (deviation.tensor == nullptr) {
    return draw({Law::Normal, 0, deviation.number.as<double>()}, model->shape(), model->dtype()) +
           *model;
  }
  In scale = *deviation.tensor;
  if (!like(scale) || is_recorded(scale) || !all(scale >= 0)) return {};
  const Tensor noise = draw(kNormal, model->shape(), model->dtype()) * scale;
  return mean.tensor != nullptr ? noise + *model : noise + mean.number.as<double>();
}

Tensor bernoulli(In p) {
  if (!suits(p) || is_recorded(p) || !all(logical_and(p >= 0, p <= 1))) return {};
  return to(draw(kUniform, p.shape(), p.dtype()) < p, p.dtype());
}

// One sample is the winner of a race of exponential clocks. Several are read off the running sums.
Tensor multinomial(In input, int64_t count, bool replacement) {
  constexpr int64_t kMostComparisons = 4096;  // past which PyTorch's binary search wins
  if (!suits(input) || input.rank() < 1 || input.rank() > 2 || !input.layout()->contiguous ||
      count < 1 || (count > 1 && (!replacement || count > kMostComparisons / input.numel()))) {
    return {};
  }
  const Tensor weights = detach(input);
  const Tensor totals = sum(weights, {-1}, true);
  if (!all(logical_and(weights >= 0, logical_and(totals > 0, totals < INFINITY)))) return {};
  if (count == 1)
    return argmax(weights / draw(kExponential, input.shape(), input.dtype()), -1, true);
  const Tensor sums = cumsum(weights, -1);
  const Tensor bounds = to(sums / narrow(sums, -1, sums.size(-1) - 1, 1), DType::Float64);
  Dims shape = input.shape();
  shape[shape.size() - 1] = count;
  return sum(unsqueeze(bounds, -2) < unsqueeze(draw(kUniform, shape, DType::Float64), -1), {-1});
}

Tensor gumbel_softmax(In logits, double temperature, bool hard, int64_t dim) {
  if (!suits(logits) || logits.rank() == 0 || !logits.layout()->contiguous) return {};
  const int along = wrap_dim("gumbel_softmax", dim, logits.rank());
  const Tensor noise = log(draw(kExponential, logits.shape(), logits.dtype()));
  Tensor soft = softmax((logits - noise) / temperature, along);
  if (!hard) return soft;
  const Tensor chosen = zeros(logits.shape(), logits.dtype());
  scatter_fill(chosen, along, argmax(soft, along, true), 1);
  return chosen - detach(soft) + soft;
}

// Where finegrad may not draw, PyTorch's `bernoulli` gives the same mask.
Tensor dropout_mask(In x, double kept) {
  if (can_draw()) return draw({Law::Bernoulli, kept}, x.shape(), x.dtype());
  static const nb::handle op = nb::getattr(nb::module_::import_("torch"), "bernoulli").release();
  const nb::object model = nb::steal(wrap(zeros(x.shape(), x.dtype())));
  const nb::float_ probability(kept);
  PyObject* const values[] = {model.ptr(), probability.ptr()};
  return *peek(fall_back(op.ptr(), {values, 2, nullptr}).ptr());
}

Tensor dropout(In x, double p, bool training) {
  if (p >= 0 && p <= 1 && (!training || p == 0)) return x;
  if (!(p > 0 && p < 1) || !is_floating(x.dtype()) || !is_like_contiguous(x) || x.numel() == 0)
    return {};
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): a fallback may end `x`
  const Tensor input = x;
  return input * (dropout_mask(input, 1 - p) / (1 - p));
}

void def_fills() {
  const std::string generator = ", *, ~generator=None";
  def(
      ".uniform_", "self, from_=0.0, to=1.0" + generator,
      [](In x, double low, double high) { return refilled(x, {Law::Uniform, low, high}); },
      Trait::InPlace);
  def(
      ".normal_", "self, mean=0.0, std=1.0" + generator,
      [](In x, double mean, double spread) { return refilled(x, {Law::Normal, mean, spread}); },
      Trait::InPlace);
  def(
      ".exponential_", "self, lambd=1.0" + generator,
      [](In x, double rate) { return refilled(x, {Law::Exponential, rate}); }, Trait::InPlace);
  def(
      ".bernoulli_", "self, p=0.5" + generator,
      [](In x, Scalar p) { return refilled(x, {Law::Bernoulli, p.as<double>()}); }, Trait::InPlace);
}

}  // namespace

void def_random() {
  def_standard<Law::Uniform>("rand");
  def_standard<Law::Normal>("randn");
  def("torch.randint", std::string("low, high, size, *, ") + kOptions, integers);
  def("torch.randint", std::string("high, size, *, ") + kOptions,
      [](int64_t high, const Dims& shape, MaybeDType dtype) {
        return integers(0, high, shape, dtype);
      });
  def_fills();
  def("torch.normal", "mean, std, *, ~generator=None", normal);
  def("torch.normal", std::string("mean, std, size, *, ") + kOptions,
      [](Scalar mean, Scalar deviation, const Dims& shape, MaybeDType dtype) {
        return floats({Law::Normal, mean.as<double>(), deviation.as<double>()}, shape,
                      dtype.value_or(modes.default_float));
      });
  def("bernoulli", "input, *, ~generator=None", bernoulli);
  def("multinomial", "input, num_samples, replacement=False, *, ~generator=None", multinomial);
  def("F.gumbel_softmax", "logits, tau=1, hard=False, ~eps=1e-10, dim=-1", gumbel_softmax);
  def("F.dropout", "input, p=0.5, training=True, inplace=False", dropout, Trait::MayReturnSelf);
}

}  // namespace finegrad::python
