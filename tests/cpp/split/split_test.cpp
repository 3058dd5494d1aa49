// Split passes give the gradients of one sweep, and keep only what is still to be read.
#include <sstream>

#include "tensor_testing.h"

namespace finegrad {
namespace {

using testing::HasSubstr;

struct Net : nn::Module {
  void members(nn::Members& add) override {
    add("w", w);
    add("tied", tied);
    add("b", b);
    add("fixed", fixed);
  }
  Tensor operator()(const Tensor& x, int turns) const {
    Tensor h = x;
    for (int i = 0; i < turns; ++i) h = tanh(linear(h, i % 2 == 0 ? w : tied, b) * fixed - 2);
    return h;
  }

  Tensor w = sample_leaf({3, 3}, 1);
  Tensor tied = w;
  Tensor b = sample_leaf({3}, 2);
  Tensor fixed = sample({3}, 3);
};

template <class T>
std::string text_of(const T& printable) {
  std::ostringstream text;
  text << printable;
  return text.str();
}

TEST(Split, GivesTheGradientsOfOneSweepInAnyOrder) {
  for (const int turns : {2, 60}) {
    Net net;
    auto passes = split(net);
    std::vector<SavedTensors> pending;
    std::vector<Tensors> expected;
    for (unsigned call = 0; call < 7; ++call) {
      const Tensor x = sample_leaf({2, 3}, 10 + call);
      auto [out, saved] = passes.forward(x, turns);
      EXPECT_FALSE(out.requires_grad());
      expect_close(out, net(x, turns));
      expected.push_back(gradients(net(x, turns), {x, net.w, net.b}));
      pending.push_back(std::move(saved));
    }
    EXPECT_EQ(passes.replayed(), turns == 60);
    for (size_t i = pending.size(); i-- > 1;)
      expect_close(passes.backward_input(pending[i], {sample({2, 3}, 99)})[0], expected[i][0]);
    auto [of_inputs, of_weights] = passes.backward(pending[0], {sample({2, 3}, 99)});
    expect_close(of_inputs[0], expected[0][0]);
    for (size_t i = 0; i < pending.size(); ++i) {
      if (i > 0) of_weights = passes.backward_weight(pending[i]);
      ASSERT_EQ(of_weights.size(), 2);
      expect_close(of_weights.at("w"), expected[i][1]);
      expect_close(of_weights.at("b"), expected[i][2]);
      EXPECT_EQ(pending[i].nbytes(), 0);
    }
    EXPECT_FALSE(net.w.grad().defined());
  }
}

TEST(Split, PostponesAConvolutionsWeightAndFreesTheRest) {
  nn::Sequential net(nn::Conv2d(1, 2, {2}), [](const Tensor& x) { return tanh(x); });
  auto passes = split(net);
  const Tensor x = to(sample({1, 1, 4, 4}, 1), DType::Float32).set_requires_grad();
  auto [out, saved] = passes.forward(x);
  EXPECT_THAT(text_of(saved), HasSubstr("saved by tanh: float32[1, 2, 3, 3], 72 bytes"));
  passes.backward_input(saved, {sample(out.shape(), 99)});
  EXPECT_THAT(text_of(saved), HasSubstr("gradient for conv2d"));
  EXPECT_THAT(text_of(saved), testing::Not(HasSubstr("tanh")));
  const Tensor expected = gradients(net(x), net.parameters())[0];
  // A write gives the tape a copy of what it saved.
  assign(detach(x), zeros(x.shape(), x.dtype()));
  expect_close(passes.backward_weight(saved).at("0.weight"), expected, 1e-5);
  const std::string programs = text_of(passes);
  EXPECT_THAT(programs,
              HasSubstr("forward(x0: float32[1, 1, 4, 4]):\n    t1 = conv2d(x0, 0.weight)"));
  EXPECT_THAT(programs.substr(programs.find("backward_weight")), HasSubstr("conv2d_backward("));
}

TEST(Split, TakesAFunctionOfSeveralArgumentsAndResults) {
  auto passes = split([](const Tensor& a, double factor, const Tensors& others) {
    return Tensors{a * others[0] * factor, sum(others[1])};
  });
  const Tensor a = sample_leaf({2}, 1);
  const Tensor b = sample({2}, 2);
  auto [out, saved] = passes.forward(a * 1, 3.0, Tensors{b, a});
  EXPECT_EQ(out.size(), 2);
  const Tensors found = passes.backward_input(saved, {ones({2}, DType::Float64), Tensor()});
  ASSERT_EQ(found.size(), 3);
  expect_close(found[0], b * 3);
  EXPECT_FALSE(found[1].defined() || found[2].defined());
  EXPECT_TRUE(passes.backward_weight(saved).empty());
}

TEST(Split, NamesEachMisuse) {
  Net net;
  auto passes = split(net);
  const Tensor x = sample_leaf({2, 3}, 1);
  SavedTensors saved = passes.forward(x, 1).second;
  expect_error([&] { passes.backward_weight(saved); }, "backward_input has seen");
  expect_error([&] { passes.backward_input(saved, {}); }, "for each of 1 outputs");
  expect_error([&] { passes.backward_input(saved, {x[0]}); }, "for output 0");
  passes.backward_input(saved, {x});
  expect_error([&] { passes.backward(saved, {x}); }, "Only backward_weight is left");
  passes.backward_weight(saved);
  expect_error([&] { passes.backward_weight(saved); }, "spent");

  saved = passes.forward(x, 1).second;
  assign(detach(net.b), net.fixed);
  expect_error([&] { passes.backward(saved, {x}); }, "the weight 'b' has changed");
  auto captures = split([&](const Tensor& y) { return y * net.b; });
  expect_error([&] { captures.forward(x); }, "neither an argument nor a parameter");
}

}  // namespace
}  // namespace finegrad
