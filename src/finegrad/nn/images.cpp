#include "finegrad/nn/images.h"

#include "finegrad/nn/convolution_kernel.h"
#include "finegrad/nn/packed_routine.h"
#include "finegrad/ops/compose.h"
#include "finegrad/ops/function.h"
#include "finegrad/tensor/observer.h"

namespace finegrad {
namespace {

using Part = Convolution::Part;
using Parts = std::array<Tensor, 3>;
using enum Convolution::Part;

Tensor missing_part(const Convolution& convolution, Part wanted, const Parts& parts);

// Computes one part of a convolution from the other two. The gradients of those are again such
// parts, so it has derivatives of every order.
class ConvolutionPass final : public PackedRoutine, public Function {
 public:
  ConvolutionPass(const Convolution& convolution, Part wanted)
      : convolution_(convolution), wanted_(wanted) {}

  std::string_view name() const override { return "conv2d"; }
  int64_t work() const override { return convolution_.work(); }
  bool is_separable() const override { return true; }
  Part operand(size_t i) const { return static_cast<Part>((wanted_ + 1 + i) % 3); }

  Tensors backward(const FunctionContext& context) override {
    Tensors gradients(2);
    for (const size_t i : {0, 1}) {
      if (!context.needs_grad[i]) continue;
      Parts parts;
      parts[wanted_] = context.grads[0];
      parts[operand(1 - i)] = context.saved[1 - i];
      gradients[i] = missing_part(convolution_, operand(i), parts);
    }
    return gradients;
  }

 private:
  void run_packed(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    std::array<void*, 3> data{};
    data[wanted_] = outputs[0].data;
    for (const size_t i : {0, 1}) data[operand(i)] = inputs[i].data;
    convolution_.compute(wanted_, outputs[0].dtype, data);
  }

  Convolution convolution_;
  Part wanted_;
};

Tensor missing_part(const Convolution& convolution, Part wanted, const Parts& parts) {
  const auto pass = std::make_shared<ConvolutionPass>(convolution, wanted);
  const Tensor operands[] = {parts[pass->operand(0)], parts[pass->operand(1)]};
  const OutputSpec result{convolution.shapes[wanted], operands[0].dtype()};
  return record_function(pass, operands, run_routine(pass, {&result, 1}, operands), operands)[0];
}

void expect_images(std::string_view op, const Tensor& x) {
  expect_floating(op, x);
  expect((x.rank() == 3 || x.rank() == 4) && x.size(-2) > 0 && x.size(-1) > 0, op,
         "[batch, channels, height, width] or [channels, height, width], with pixels", x.shape());
}

Dims for_both(std::string_view op, std::string_view what, const Dims& given, int64_t least) {
  const auto is_valid = [&](int64_t n) { return n >= least && n <= INT32_MAX; };
  if (given.empty() || given.size() > 2 || !std::ranges::all_of(given, is_valid)) {
    fail(op, ": expected a ", what, " of one or two numbers from ", least, " up, got ", given);
  }
  return {given[0], given.back()};
}

// Bins may overlap, and differ in length by one.
Tensor bin_means(const Tensor& x, int64_t dim, int64_t count) {
  const int64_t size = x.size(dim);
  Tensors means;
  for (int64_t bin = 0; bin < count; ++bin) {
    const int64_t stop = ((bin + 1) * size + count - 1) / count;
    means.push_back(mean(slice(x, dim, bin * size / count, stop), {dim}));
  }
  return stack(means, dim);
}

}  // namespace

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ConvOptions& options) {
  const Observed observed("conv2d");
  constexpr std::string_view kOp = "conv2d";
  expect_images(kOp, x);
  if (x.rank() == 3) return conv2d(unsqueeze(x, 0), weight, bias, options)[0];
  expect_same_dtype(kOp, x, weight);
  expect_same_dtype(kOp, x, bias);
  expect(weight.rank() == 4 && weight.numel() > 0 && weight.size(1) == x.size(1), kOp,
         "a weight [out, in, height, width] for the input's channels", weight.shape(), " for ",
         x.shape());
  if (bias.defined()) {
    expect(bias.shape() == Dims{weight.size(0)}, kOp, "a bias for each output channel",
           bias.shape(), " for a weight of shape ", weight.shape());
  }
  Convolution convolution{{x.shape(), weight.shape(), Dims{x.size(0), weight.size(0)}},
                          for_both(kOp, "stride", options.stride, 1),
                          for_both(kOp, "padding", options.padding, 0)};
  for (const int i : {0, 1}) {
    const int64_t slack = x.size(2 + i) + 2 * convolution.padding[i] - weight.size(2 + i);
    expect(slack >= 0, kOp, "a window within the padded input", weight.shape(), " for ", x.shape(),
           " and padding ", convolution.padding);
    convolution.shapes[kOutput].push_back(slack / convolution.stride[i] + 1);
  }
  Tensor result = missing_part(convolution, kOutput, {x, weight});
  return bias.defined() ? result + reshape(bias, {-1, 1, 1}) : result;
}

Tensor adaptive_avg_pool2d(const Tensor& x, const Dims& size) {
  constexpr std::string_view kOp = "adaptive_avg_pool2d";
  expect_images(kOp, x);
  const Dims counts = for_both(kOp, "size", size, 1);
  return bin_means(bin_means(x, -1, counts[1]), -2, counts[0]);
}

}  // namespace finegrad
