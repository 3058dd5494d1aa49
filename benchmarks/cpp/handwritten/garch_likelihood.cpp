// The garch_likelihood workload by hand. Each pass is one scalar recurrence; the rest is SIMD.
#include <Eigen/Core>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace {

using Series = Eigen::Map<Eigen::ArrayXf>;
using ConstSeries = Eigen::Map<const Eigen::ArrayXf>;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

struct Model {
  explicit Model(const float* raw)
      : drift(raw[0]),
        floor(sigmoid(raw[1])),
        news(sigmoid(raw[2])),
        fear(sigmoid(raw[3])),
        memory(sigmoid(raw[4])) {}

  float drift, floor, news, fear, memory;
};

}  // namespace

// Fills `variances`, one for each day, for the backward pass.
extern "C" void garch_forward(int64_t days, const float* returns, const float* raw,
                              float* variances, float* likelihood) {
  const Model model(raw);
  const ConstSeries history(returns, days);
  const auto count = static_cast<float>(days);
  const auto shock = history - model.drift;
  const auto earlier = shock.head(days - 1);

  Series variance(variances, days);
  variance[0] = (history - history.mean()).square().sum() / (count - 1);
  variance.tail(days - 1) =
      model.floor + model.news * earlier.square() + model.fear * earlier.min(0.0F).square();
  for (int64_t t = 1; t < days; ++t) variances[t] += model.memory * variances[t - 1];

  const float surprise = (variance.log() + shock.square() / variance).sum() / count;
  *likelihood = (std::log(2 * std::numbers::pi_v<float>) + surprise) / 2;
}

extern "C" void garch_backward(int64_t days, const float* returns, const float* raw,
                               const float* variances, const float* grad, float* grad_raw) {
  const Model model(raw);
  const ConstSeries history(returns, days);
  const ConstSeries variance(variances, days);
  const float share = *grad / static_cast<float>(days);
  const auto shock = history - model.drift;
  const auto loss = shock.min(0.0F);

  Eigen::ArrayXf grad_variance(days + 1);
  grad_variance << share / 2 * (variance - shock.square()) / variance.square(), 0;
  float later = 0;
  for (int64_t t = days - 1; t > 0; --t) {
    later = grad_variance[t] + model.memory * later;
    grad_variance[t] = later;
  }

  const auto next = grad_variance.tail(days);
  const auto slope = [](float sigmoid) { return sigmoid * (1 - sigmoid); };
  grad_raw[0] =
      -(share * shock / variance + 2 * next * (model.news * shock + model.fear * loss)).sum();
  grad_raw[1] = slope(model.floor) * next.sum();
  grad_raw[2] = slope(model.news) * (next * shock.square()).sum();
  grad_raw[3] = slope(model.fear) * (next * loss.square()).sum();
  grad_raw[4] = slope(model.memory) * (next * variance).sum();
}
