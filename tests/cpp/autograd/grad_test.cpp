#include "finegrad/autograd/components.h"
#include "tensor_testing.h"

namespace finegrad {
namespace {

using testing::ElementsAre;
using Body = std::function<Tensor(const Tensor&)>;

void expect_finite_differences(const Body& f, const Tensor& at) {
  const Tensor x = clone(at).set_requires_grad();
  const Tensor output = f(x);
  const Tensor weights = sample(output.shape(), 99);
  const Tensor expected = zeros({x.numel()}, DType::Float64);
  for (int64_t i = 0; i < x.numel(); ++i) {
    for (const double step : {1e-6, -1e-6}) {
      Tensor moved = clone(at);
      view(moved, {-1})[i] += step;
      expected[i] += detach(sum(f(moved.set_requires_grad()) * weights)) / (2 * step);
    }
  }
  expect_close(reshape(gradients(output, {x})[0], {-1}), expected, 1e-5);
}

const std::vector<Body> kBodies = {
    [](const Tensor& x) { return tanh(x) * x[0] / sum(x, {1}, true); },
    [](const Tensor& x) { return matmul(x, transpose(x, 0, 1)) * matmul(x[0], x[1]); },
    [](const Tensor& x) { return matmul(unsqueeze(x, 2), unsqueeze(exp(x), 1)); },
    [](const Tensor& x) { return prod(x, {1}) * amax(x) + mean(cumsum(x * x, 0)); },
    [](const Tensor& x) {
      return pow(x[{tensor<int64_t>({1, 1, 0}), tensor<int64_t>({2, 2, -1})}], 3);
    },
    [](const Tensor& x) { return square(cat(Tensors{x, stack(Tensors{x[2], sin(x[0])})})); },
    [](const Tensor& x) { return where(x > 1, x * x, diagonal(x)[1]); },
    [](const Tensor& x) {
      Tensor state = clone(x);
      for (int64_t i = 1; i < 3; ++i) state[i] = state[i] * sin(state[i - 1]);
      state[{Slice{}, Slice{1}}] += state[{Slice{}, Slice{0, -1}}];
      state[tensor<int64_t>({2, 0})] *= x[1];
      return state;
    },
};

TEST(Grad, AgreesWithFiniteDifferences) {
  for (const Body& body : kBodies) expect_finite_differences(body, sample({3, 4}, 1));
}

TEST(Grad, OfAGradientAgreesWithFiniteDifferences) {
  for (const Body& body : kBodies) {
    expect_finite_differences(
        [&](const Tensor& x) { return gradients(body(x), {x}, {.create_graph = true})[0]; },
        sample({3, 4}, 2));
  }
}

TEST(Grad, OfAWeightUsedManyTimesOrByColumnsIsThatOfOneProduct) {
  const Tensor weight = sample_leaf({130, 20}, 1);
  const Tensor x = sample({9, 130}, 2);
  Tensors rows;
  for (const Tensor& row : unbind(x)) rows.push_back(matmul(row, weight));
  expect_close(gradients(stack(rows), {weight})[0], gradients(matmul(x, weight), {weight})[0]);
  Tensors units;
  for (const Tensor& column : unbind(weight, 1)) units.push_back(matmul(x[0], column));
  expect_close(gradients(stack(units), {weight})[0], gradients(matmul(x[0], weight), {weight})[0]);
}

TEST(Grad, OfAViewCountsOnlyWhatWentThroughIt) {
  const Tensor x = tensor({1.0, 2.0}).set_requires_grad();
  const Tensor first = x[{Slice{0, 1}}];
  const Tensor y = first[0] * 3 + x[0] * 5;
  const Tensors found = grad({&y, 1}, Tensors{first, x});
  EXPECT_THAT(numbers(found[0]), ElementsAre(3));
  EXPECT_THAT(numbers(found[1]), ElementsAre(8, 0));
}

TEST(Grad, OfAViewIsExactAtAnyDepthAndAfterAnyNumberOfOthers) {
  const Tensor x = sample_leaf({2, 2, 2, 2}, 1);
  const Tensor first = x[0];
  const Tensor deep = first[0][0][0];
  Tensor y = deep * 3;
  x.storage().views = Lineage::kAnonymous - 4;
  for (int i = 0; i < 4; ++i) y = y + x[0][0][0][0];
  const Tensor late = x[0];
  y = y + late[0][0][0] * 5;
  const Tensors found = grad({&y, 1}, Tensors{deep, first, late, x});
  const auto corner = [&](size_t i) { return numbers(found[i])[0]; };
  EXPECT_THAT((std::array{corner(0), corner(1), corner(2), corner(3)}), ElementsAre(3, 3, 5, 12));
}

TEST(Grad, OfAnExpandedViewTellsItsElementsApart) {
  const Tensor x = tensor({1.0, 2.0}).set_requires_grad();
  const Tensor wide = expand(x, {2, 2});
  const Tensor y = sum(wide[1] * 3) + transpose(wide, 0, 1)[1][0] * 5 + x[0];
  const Tensors found = grad({&y, 1}, Tensors{wide, x});
  EXPECT_THAT(numbers(found[0]), ElementsAre(0, 5, 3, 3));
  EXPECT_THAT(numbers(found[1]), ElementsAre(4, 8));
}

TEST(Views, AreFreedWithoutRecursionInAChainOfAnyLength) {
  Tensor rest = sample_leaf({1'000'001}, 1);
  for (int i = 0; i < 1'000'000; ++i) rest = restride(rest, {1}, {1}, 1);
  EXPECT_EQ(rest.offset(), 1'000'000);
}

TEST(Scalars, BeyondAnIntegersRangeGiveItsLowestValue) {
  EXPECT_EQ(Scalar(1e30).as<int64_t>(), std::numeric_limits<int64_t>::min());
  EXPECT_EQ(Scalar(std::nan("")).as<int32_t>(), std::numeric_limits<int32_t>::min());
  EXPECT_EQ(Scalar(-2.9).as<int32_t>(), -2);
}

TEST(Grad, GivesResultsThatShareNoMemory) {
  const Tensor x = sample_leaf({2}, 1);
  const Tensor y = x + 1;
  const Tensor seed = ones({2}, DType::Float64);
  const Tensors found = grad({&y, 1}, Tensors{x, y}, {&seed, 1});
  found[0] *= 2;
  EXPECT_THAT(numbers(found[1]), ElementsAre(1, 1));
  EXPECT_THAT(numbers(seed), ElementsAre(1, 1));
}

TEST(Grad, IsUndefinedWhereNothingArrives) {
  const Tensor used = sample_leaf({2}, 1);
  const Tensor unused = sample_leaf({2}, 2);
  EXPECT_FALSE(gradients(used * detach(unused), {used, unused})[1].defined());
}

TEST(Grad, NeverChangesItsSeed) {
  const Tensor x = sample_leaf({3}, 1);
  const Tensor y = exp(x) + 0;
  y[1] = x[0];
  const Tensor seed = ones({3}, DType::Float64);
  grad({&y, 1}, {&x, 1}, {&seed, 1});
  EXPECT_THAT(numbers(seed), ElementsAre(1, 1, 1));
}

TEST(Backward, AddsToLeavesAndFreesSavedValuesUnlessRetained) {
  const Tensor x = tensor({3.0}).set_requires_grad();
  const Tensor y = x * x;
  backward({&y, 1}, {}, {.retain_graph = true});
  y.backward();
  EXPECT_THAT(numbers(x.grad()), ElementsAre(12));
  EXPECT_THROW(y.backward(), Error);
  x.clear_grad();
  EXPECT_FALSE(x.grad().defined());
}

TEST(Backward, UsesTheValuesThatALeafHadWhenItWasRead) {
  const Tensor x = tensor({3.0}).set_requires_grad();
  const Tensor y = x * x;
  EXPECT_THROW(x += 1, Error);
  {
    const NoGrad update;
    x += 1;
  }
  y.backward();
  EXPECT_THAT(numbers(x.grad()), ElementsAre(6));
}

TEST(Backward, RunsAndFreesALongChainWithoutRecursion) {
  const Tensor x = tensor({1.0}).set_requires_grad();
  Tensor y = x;
  for (int i = 0; i < 1'000'000; ++i) y = y + x;
  y.backward();
  EXPECT_THAT(numbers(x.grad()), ElementsAre(1'000'001));
}

TEST(Hooks, ReplaceAGradientUntilRemoved) {
  const Tensor x = tensor({1.0}).set_requires_grad();
  const Tensor y = x * 2;
  const auto remove = add_hook(y, [](const Tensor& gradient) { return gradient * 10; });
  const Tensor z = y + x;
  EXPECT_THAT(numbers(grad({&z, 1}, {&x, 1}, {}, {.retain_graph = true})[0]), ElementsAre(21));
  remove();
  EXPECT_THAT(numbers(grad({&z, 1}, {&x, 1})[0]), ElementsAre(3));
}

TEST(CustomFunctions, HaveDerivativesOfEveryOrderThroughWhatTheySave) {
  const auto both = custom_function(
      "both",
      [](const Tensors& inputs, Tensors& saved) {
        saved = {inputs[0], exp(inputs[0])};
        return Tensors{saved[1], square(inputs[0])};
      },
      [](const FunctionContext& context) {
        Tensor gradient = context.grads[0] * context.saved[1];
        if (context.grads[1].defined())
          gradient = gradient + 2 * context.grads[1] * context.saved[0];
        return Tensors{gradient};
      });
  const Body body = [&](const Tensor& x) {
    const Tensors results = both({x});
    return results[0] * results[1];
  };
  expect_finite_differences(body, sample({3}, 1));
  expect_finite_differences(
      [&](const Tensor& x) { return gradients(body(x), {x}, {.create_graph = true})[0]; },
      sample({3}, 2));
}

TEST(Components, JoinOutputsThatShareMoreThanALeaf) {
  const Tensor x = sample_leaf({2}, 1);
  const Tensor shared = exp(x);
  const std::vector<Component> parts =
      components(Tensors{shared * 2, sin(x), shared * 3, detach(x)});
  ASSERT_EQ(parts.size(), 2);
  EXPECT_THAT(parts[0].outputs, ElementsAre(0, 2));
  EXPECT_THAT(parts[1].outputs, ElementsAre(1));
  EXPECT_EQ(parts[1].leaves.size(), 1);
}

TEST(Components, PutAnOutputAboveThoseThatItWasComputedFrom) {
  const Tensor shared = exp(sample_leaf({2}, 1));
  const Tensor hidden = sin(shared);
  const Tensor later = hidden * shared;
  EXPECT_THAT(components(Tensors{later + hidden, hidden, cos(shared), later})[0].levels,
              ElementsAre(2, 0, 0, 1));
}

}  // namespace
}  // namespace finegrad
