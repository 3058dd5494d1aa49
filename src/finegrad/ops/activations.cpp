#include "finegrad/ops/activations.h"

#include "finegrad/ops/compose.h"
#include "finegrad/ops/rearrange.h"

namespace finegrad {

Tensor softplus(const Tensor& x, double beta, double threshold) {
  expect_floating("softplus", x);
  if (beta == 1 && threshold == 20) return softplus(x);
  const Tensor sharpened = x * beta;
  return where(sharpened > threshold, x, log_sigmoid(-sharpened) / -beta);
}

Tensor gelu_tanh(const Tensor& x) {
  constexpr double kRootOfTwoOverPi = 0.7978845608028654;
  expect_floating("gelu", x);
  return 0.5 * x * (1 + tanh(kRootOfTwoOverPi * (x + 0.044715 * (square(x) * x))));
}

Tensor selu(const Tensor& x) {
  expect_floating("selu", x);
  return 1.0507009873554805 * elu(x, 1.6732632423543772);
}

Tensor celu(const Tensor& x, double alpha) {
  expect_floating("celu", x);
  expect(alpha != 0, "celu", "an alpha other than zero", alpha);
  return where(x > 0, x, alpha * expm1(clamp_max(x, 0) / alpha));
}

Tensor mish(const Tensor& x) {
  expect_floating("mish", x);
  return x * tanh(softplus(x));
}

Tensor softsign(const Tensor& x) {
  expect_floating("softsign", x);
  return x / (abs(x) + 1);
}

Tensor hardtanh(const Tensor& x, double low, double high) {
  expect_floating("hardtanh", x);
  expect(low <= high, "hardtanh", "bounds in order", low, " and ", high);
  return where(x <= low, low, where(x >= high, high, x));
}

Tensor hardsigmoid(const Tensor& x) { return (hardtanh(x, -3, 3) + 3) / 6; }

Tensor hardswish(const Tensor& x) { return x * (hardtanh(x, -3, 3) + 3) / 6; }

Tensor threshold(const Tensor& x, double limit, double value) {
  expect_floating("threshold", x);
  return where(x <= limit, value, x);
}

Tensor glu(const Tensor& x, int64_t dim) {
  expect_floating("glu", x);
  expect(extent("glu", x, dim) % 2 == 0, "glu", "a dimension of even size", "shape ", x.shape());
  const std::vector<Tensor> halves = chunk(x, 2, dim);
  return halves[0] * sigmoid(halves[1]);
}

Tensor prelu(const Tensor& x, const Tensor& slopes) {
  expect_floating("prelu", x);
  expect_same_dtype("prelu", x, slopes);
  Dims shape = Dims::filled(x.rank(), 1);
  if (x.rank() > 1 && slopes.numel() != 1) shape[1] = x.size(1);
  expect(slopes.rank() <= 1, "prelu", "a vector of slopes", "shape ", slopes.shape());
  return leaky_relu(x, reshape(slopes, shape));
}

}  // namespace finegrad
