// Modules, image ops, optimizers, random numbers and gradcheck. tests/python/cpp compares them with
// PyTorch.
#include <sstream>

#include "finegrad/ops/windows.h"
#include "finegrad/trace/tracing.h"
#include "tensor_testing.h"

namespace finegrad {
namespace {

Tensor floats(const Dims& shape, unsigned seed) {
  return to(sample(shape, seed) - 1, DType::Float32).set_requires_grad();
}

TEST(Conv2d, GivesTheCompositesValuesAndGradients) {
  struct Case {
    Dims input, weight;
    ConvOptions options;
  };
  for (const Case& c : {Case{{2, 1, 12, 12}, {20, 1, 7, 7}, {{2}, {1}}},
                        Case{{2, 18, 7, 6}, {5, 18, 3, 2}, {{1, 2}, {2, 0}}},
                        Case{{3, 8, 8}, {2, 3, 1, 1}, {{3}, {0}}},
                        Case{{1, 17, 3, 3}, {17, 17, 2, 2}, {{1}, {3}}}}) {
    for (const DType dtype : {DType::Float32, DType::Float64}) {
      Tensors in = {floats(c.input, 1), floats(c.weight, 2), floats({c.weight[0]}, 3)};
      for (Tensor& x : in) x = to(x, dtype);
      const Tensor got = conv2d(in[0], in[1], in[2], c.options);
      const Tensor want =
          convolution(2, in[0], in[1], in[2], {c.options.stride, c.options.padding});
      const double tolerance = dtype == DType::Float32 ? 1e-4 : 1e-10;
      expect_close(got, want, tolerance);
      const Tensors expected = gradients(want, in);
      const Tensors found = gradients(got, in);
      for (size_t i = 0; i < in.size(); ++i) expect_close(found[i], expected[i], tolerance);
    }
  }
}

TEST(Conv2d, HasSecondDerivativesOnInputsOfAnyStrides) {
  const auto slopes = [](const Tensors& in) {
    const Tensor y = conv2d(transpose(in[0], 1, 3), transpose(in[1], 0, 2), {}, {{2, 1}, {1}});
    const Tensors first = gradients(square(y), in, {.create_graph = true});
    return cat(Tensors{flatten(first[0]), flatten(first[1])});
  };
  EXPECT_NO_THROW(gradcheck(slopes, {sample_leaf({1, 3, 3, 2}, 1), sample_leaf({2, 2, 1, 2}, 2)}));
}

TEST(Conv2d, GivesAnEmptyBatchNoGradient) {
  const Tensor weight = floats({2, 1, 2, 2}, 1);
  const Tensor y = conv2d(zeros({0, 1, 3, 3}), weight);
  EXPECT_EQ(y.shape(), (Dims{0, 2, 2, 2}));
  expect_close(gradients(y, {weight})[0], zeros(weight.shape()));
}

TEST(Conv2d, NamesWhatDoesNotFit) {
  const Tensor x = ones({1, 2, 4, 4});
  const Tensor w = ones({3, 2, 2, 2});
  expect_error([&] { conv2d(x, ones({3, 1, 2, 2})); }, "for the input's channels");
  expect_error([&] { conv2d(x, ones({3, 2, 5, 2})); }, "a window within the padded input");
  expect_error([&] { conv2d(x, w, ones({2})); }, "a bias for each output channel");
  expect_error([&] { conv2d(x, w, {}, {.stride = {0}}); }, "stride of one or two numbers from 1");
  expect_error([&] { conv2d(x, to(w, DType::Float64)); }, "float64");
}

TEST(AdaptiveAvgPool2d, AveragesBinsThatOverlap) {
  const Tensor x = sample_leaf({2, 2, 5, 3}, 1);
  expect_close(adaptive_avg_pool2d(x, {3, 4}), adaptive_pool(Pooling::Mean, 2, x, {3, 4}));
}

struct Tied : nn::Module {
  nn::Linear first{2, 2};
  nn::Linear second = first;
  Tensor scale = full({1}, 2);

  Tensor operator()(const Tensor& x) const { return second(tanh(first(x))) * scale; }
  void members(nn::Members& add) override {
    add("first", first);
    add("second", second);
    add("scale", scale);
  }
};

TEST(Module, PrintsItsParametersUnderPyTorchsNames) {
  nn::Linear head(2, 1);
  head.bias = Tensor();
  std::ostringstream text;
  text << nn::Sequential(nn::Embedding(3, 2), relu, nn::Sequential(Tied(), head));
  EXPECT_EQ(text.str(),
            "0.weight: float32 [3, 2]\n"
            "2.0.first.bias: float32 [2]\n"
            "2.0.first.weight: float32 [2, 2]\n"
            "2.0.scale: float32 [1], not trained\n"
            "2.0.second.bias: float32 [2]\n"
            "2.0.second.weight: float32 [2, 2]\n"
            "2.1.weight: float32 [1, 2]\n"
            "15 values\n");
}

TEST(Printing, ShowsOnlyTheEndsOfALargeTensor) {
  std::ostringstream text;
  text << arange(7) << view(arange(1002), {2, -1});
  EXPECT_EQ(text.str(),
            "[0, 1, 2, 3, 4, 5, 6]"
            "[[0, 1, 2, ..., 498, 499, 500], [501, 502, 503, ..., 999, 1000, 1001]]");
}

TEST(Module, ReplaysWithTheWeightsThatItHasNow) {
  nn::Sequential net(
      nn::Conv2d(1, 2, {2}), [](const Tensor& x) { return mean(x, {2, 3}); }, Tied());
  auto replayed = jit(net, [&](const Tensor& x) { return net(transpose(x, 2, 3)); });
  Tensors weights = net.parameters();
  weights.pop_back();
  for (unsigned step = 0; step < 5; ++step) {
    const Tensor x = floats({3, 1, 4, 5}, step);
    const Tensor got = replayed(x);
    const Tensor want = net(transpose(x, 2, 3));
    expect_close(got, want, 1e-5);
    const Tensors found = gradients(got, weights);
    const Tensors expected = gradients(want, weights);
    const NoGrad no_grad;
    for (size_t i = 0; i < weights.size(); ++i) {
      expect_close(found[i], expected[i], 1e-5);
      weights[i] -= 0.1 * found[i];
    }
  }
  EXPECT_TRUE(replayed.replayed()) << replayed.reason();
}

TEST(Module, GetsItsParametersBackIfARecordingThrows) {
  nn::Linear layer(2, 2);
  const Root* own = &layer.weight.root();
  auto failing = jit(layer, [&](const Tensor& x) { return layer(is_tracing() ? x[5] : x); });
  failing(ones({2}));
  EXPECT_THROW(failing(ones({2})), IndexError);
  EXPECT_EQ(&layer.weight.root(), own);
}

TEST(Module, LoadsAStateWholeOrNotAtAll) {
  Tied net;
  const Tensor before = clone(net.first.bias);
  const NamedTensors good = {{"first.bias", ones({2}, DType::Float64)},
                             {"second.weight", eye(2, 2)},
                             {"scale", ones({1})}};
  const auto refused = [&](const std::string& name, const Tensor& value, const char* cause) {
    NamedTensors state = good;
    state[name] = value;
    if (!value.defined()) state.erase(name);
    expect_error([&] { net.load_state_dict(state); }, cause);
    expect_close(net.first.bias, before);
  };
  refused("scale", {}, "\"scale\" is missing");
  refused("third", ones({1}), "no parameter \"third\"");
  refused("scale", ones({}), "expected float32 [1] for \"scale\", got float32 []");
  refused("scale", ones({1}, DType::Int64), "got int64 [1]");
  refused("second.bias", zeros({2}), "is tied to a parameter that is given other values");
  net.load_state_dict(good);
  expect_close(net(ones({2})), tanh(full({2}, 2)) + 1, 1e-6);
  EXPECT_TRUE(net.first.weight.requires_grad());
}

TEST(Optimizer, StepsOnlyWhatHasAGradient) {
  const Tensor used = ones({1}).set_requires_grad();
  const Tensor unused = ones({1}).set_requires_grad();
  nn::SGD sgd({used, unused, ones({1})}, {.lr = 0.25, .momentum = 0.5, .weight_decay = 1});
  used.backward();
  sgd.step();
  sgd.options.lr = 0.125;
  sgd.step();
  EXPECT_EQ(used.item<float>(), 1 - 0.25 * 2 - 0.125 * (0.5 * 2 + 1.5));
  EXPECT_EQ(unused.item<float>(), 1);
  sgd.zero_grad();
  EXPECT_FALSE(used.grad().defined());
}

TEST(Optimizer, RefusesWhatItCannotTrain) {
  const Tensor w = sample_leaf({2}, 1);
  expect_error([&] { nn::SGD({w * 2}, {}); }, "parameter 0 is not a leaf");
  expect_error([&] { nn::SGD({w[0]}, {}); }, "parameter 0 is not a leaf");
  expect_error([&] { nn::SGD({w, w}, {}); }, "parameter 1 is listed twice");
  expect_error([&] { nn::Adam({w}, {.beta2 = 1}).step(); }, "Adam: expected betas in [0, 1)");
}

TEST(Random, FollowsItsSeedAndItsDistribution) {
  manual_seed(1);
  const Tensor normal = randn({20000});
  EXPECT_NEAR(mean(normal).item<double>(), 0, 0.03);
  EXPECT_NEAR(mean(pow(normal, 4)).item<double>(), 3, 0.2);
  EXPECT_NEAR(variance(rand({20000}, DType::Float64)).item<double>(), 1.0 / 12, 0.003);
  EXPECT_THAT(numbers(randperm(30)), testing::AllOf(testing::Ne(numbers(arange(30))),
                                                    testing::WhenSorted(numbers(arange(30)))));
  manual_seed(1);
  EXPECT_EQ(numbers(randn({20000})), numbers(normal));
}

TEST(Random, DrawsAnewInEveryCallOfJit) {
  auto noisy = jit([](const Tensor& x) { return x + rand({1}); });
  manual_seed(2);
  const Tensor expected = rand({5});
  manual_seed(2);
  for (int64_t i = 0; i < 5; ++i) EXPECT_EQ(numbers(noisy(zeros({1}))), numbers(expected[i]));
  EXPECT_THAT(noisy.reason(), testing::HasSubstr("random numbers"));
}

TEST(Gradcheck, NamesTheEntryThatABackwardGetsWrong) {
  const auto doubling = [](const Tensor& slopes) {
    const auto f = custom_function(
        "double", [](const Tensors& in, Tensors&) { return Tensors{2 * in[0]}; },
        [=](const FunctionContext& context) { return Tensors{context.grads[0] * slopes}; });
    gradcheck([&](const Tensors& in) { return f(in)[0]; }, {sample_leaf({2}, 1)});
  };
  doubling(tensor({2.0, 2.0}));
  expect_error([&] { doubling(tensor({2.0, 3.0})); },
               "element 1 of the result by element 1 of input 0 is 2 by finite differences, but "
               "backward gave 3");
  expect_error([&] { doubling(tensor({2.0, double{NAN}})); }, "nan");
  const auto cut = [](const Tensors& in) { return detach(in[0]); };
  expect_error([&] { gradcheck(cut, {sample_leaf({}, 1)}); }, "backward gave 0");
  expect_error([&] { gradcheck(cut, {floats({1}, 1)}); }, "expected float64 inputs");
}

}  // namespace
}  // namespace finegrad
