#include "finegrad/nn/layers.h"

#include <cmath>

#include "finegrad/nn/random.h"
#include "finegrad/ops/compose.h"
#include "finegrad/ops/layers.h"

namespace finegrad::nn {
namespace {

const Dims& positive(std::string_view module, const Dims& shape) {
  expect(std::ranges::min(shape) > 0, module, "positive sizes", "a weight of shape ", shape);
  return shape;
}

// Both are uniform within one over the root of the number of inputs that an output has.
void initialise(const Dims& shape, Tensor& weight, Tensor& bias) {
  const int64_t fan_in = Layout::contiguous(shape)->numel / shape[0];
  const double bound = 1 / std::sqrt(static_cast<double>(fan_in));
  weight = (rand(shape) * (2 * bound) - bound).set_requires_grad();
  bias = (rand({shape[0]}) * (2 * bound) - bound).set_requires_grad();
}

}  // namespace

Linear::Linear(int64_t in, int64_t out) { initialise(positive("Linear", {out, in}), weight, bias); }

Tensor Linear::operator()(const Tensor& x) const { return linear(x, weight, bias); }

void Linear::members(Members& add) {
  add("weight", weight);
  add("bias", bias);
}

Conv2d::Conv2d(int64_t in, int64_t out, const Dims& window, const ConvOptions& options)
    : options_(options) {
  expect(window.size() == 1 || window.size() == 2, "Conv2d", "one or two window sizes", window);
  initialise(positive("Conv2d", {out, in, window[0], window.back()}), weight, bias);
}

Tensor Conv2d::operator()(const Tensor& x) const { return conv2d(x, weight, bias, options_); }

void Conv2d::members(Members& add) {
  add("weight", weight);
  add("bias", bias);
}

Embedding::Embedding(int64_t count, int64_t features)
    : weight(randn(positive("Embedding", {count, features})).set_requires_grad()) {}

Tensor Embedding::operator()(const Tensor& indices) const { return embedding(indices, weight); }

void Embedding::members(Members& add) { add("weight", weight); }

Tensor Sequential::operator()(const Tensor& x) const {
  Tensor result = x;
  for (const Stage& stage : stages_) result = stage.apply(result);
  return result;
}

void Sequential::members(Members& add) {
  for (size_t i = 0; i < stages_.size(); ++i) {
    if (stages_[i].module) add(std::to_string(i), *stages_[i].module);
  }
}

}  // namespace finegrad::nn
