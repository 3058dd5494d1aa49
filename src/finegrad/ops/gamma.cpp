#include "finegrad/ops/gamma.h"

#include <cmath>

#include "finegrad/ops/backward.h"
#include "finegrad/ops/compose.h"
#include "finegrad/ops/memory_order.h"

namespace finegrad {
namespace {

constexpr int kMostOrders = 16;

// The derivative of order n + 1 of lgamma, for x > 0: its recurrence moves x out to where the
// asymptotic series converges to double precision.
double polygamma(int n, double x) {
  constexpr double kBernoulli[] = {1. / 6,  -1. / 30,     1. / 42, -1. / 30,
                                   5. / 66, -691. / 2730, 7. / 6};
  const auto pole = [n](double at) {  // n! / at^(n + 1)
    double value = 1 / at;
    for (int i = 1; i <= n; ++i) value *= i / at;
    return value;
  };
  double total = 0;
  while (x < 12 + 2 * n) total += pole(x++);
  const double nearest = pole(x);
  total += (n == 0 ? -std::log(x) : nearest * x / n) + nearest / 2;
  double term = nearest * (n + 1) / (2 * x);
  int k = 2;
  for (const double bernoulli : kBernoulli) {
    total += bernoulli * term;
    term *= (k + n) * (k + n + 1) / ((k + 1) * (k + 2) * x * x);
    k += 2;
  }
  return n % 2 == 0 ? -total : total;
}

// The derivative of some order of lgamma.
class Gamma final : public Routine {
 public:
  explicit Gamma(int order)
      : order_(order), name_(order == 0 ? "lgamma" : "polygamma " + std::to_string(order - 1)) {}

  std::string_view name() const override { return name_; }

  void run(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    std::vector<double> values = read_elements<double>(inputs[0]);
    for (double& x : values) {
      expect(x > 0 && std::isfinite(x), name(), "positive, finite numbers", x);
      int sign = 0;  // `std::lgamma` would write it to a global
      x = order_ == 0 ? lgamma_r(x, &sign) : polygamma(order_ - 1, x);
    }
    write_elements(outputs[0], values);
  }

 private:
  int order_;
  std::string name_;
};

Tensor gamma_derivative(const Tensor& x, int order);

void gamma_backward(Backward& b) {
  b.add(0, b.grad() * gamma_derivative(b.saved_operand(0, 0), b.node.code + 1));
}
constexpr Rule kGamma{"lgamma", gamma_backward};

Tensor gamma_derivative(const Tensor& x, int order) {
  static const auto routines = [] {
    std::vector<std::shared_ptr<const Routine>> all(kMostOrders);
    for (int i = 0; i < kMostOrders; ++i) all[i] = std::make_shared<Gamma>(i);
    return all;
  }();
  expect(order < kMostOrders, "lgamma", "a derivative of an order below 16", order);
  const OutputSpec spec{x.shape(), x.dtype()};
  Tensor result = run_routine(routines[order], {&spec, 1}, {&x, 1})[0];
  if (records(x)) {
    Node& node = attach(result, kGamma, 1, 1);
    node.code = static_cast<uint8_t>(order);
    node.edges()[0] = x.edge();
    save(node.saved()[0], x);
  }
  return result;
}

}  // namespace

Tensor lgamma(const Tensor& x) {
  expect_small("lgamma", x.numel());
  return in_order_of(x, gamma_derivative(as_floating(x), 0));
}

}  // namespace finegrad
