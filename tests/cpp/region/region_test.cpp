#include "finegrad/region/region.h"

#include "tensor_testing.h"

namespace finegrad::region {
namespace {

// Halves a row until it is small, so rows of 0.5 to 6 take several paths.
Tensor halved(const Tensor& row, const Tensor& weight) {
  Tensor v = row * weight;
  while (sum(v) > 3) v = v * 0.5;
  return sin(v);
}

// As a host would: from a path if there is one, and otherwise by running and recording the code.
Tensor call(Region& region, const Tensors& inputs) {
  if (const auto result = region.run(inputs)) return result->outputs[0];
  PathRecorder recorder(inputs);
  const Tensors outputs = {halved(inputs[0], inputs[1])};
  EXPECT_TRUE(region.add(recorder.finish(outputs).value(), 0));
  return outputs[0];
}

template <class F>
Tensor each_column(const Tensor& x, const F& f) {
  Tensors results;
  for (int64_t i = 0; i < x.size(1); ++i) results.push_back(f(select(x, 1, i)));
  return stack(results);
}

Tensor spread(unsigned seed) { return pow(sample({3, 300}, seed), 4).set_requires_grad(); }

TEST(Region, CallsOnKnownPathsRunAsOneStepForwardAndBack) {
  const Tensor weight = sample_leaf({3}, 1);
  Region region(Tensors{select(spread(2), 1, 0), weight}, {});
  auto loop = jit([&](const Tensor& x, const Tensor& w) {
    return each_column(x, [&](const Tensor& column) { return call(region, {column, w}); });
  });
  for (int round = 0; round < 4; ++round) {
    const Tensor x = spread(2);
    const Tensor got = loop(x, weight);
    const Tensor expected = each_column(x, [&](const Tensor& c) { return halved(c, weight); });
    expect_close(got, expected);
    const Tensors ours = gradients(got, {x, weight});
    const Tensors theirs = gradients(expected, {x, weight});
    expect_close(ours[0], theirs[0]);
    expect_close(ours[1], theirs[1]);
  }
  EXPECT_GE(region.path_count(), 3);
  ASSERT_TRUE(loop.replayed()) << loop.reason();
  EXPECT_LT(loop.plan()->forward_summary().steps, 6);
  EXPECT_LT(loop.plan()->backward_summary().steps, 12);
}

TEST(Region, AnUnknownPathGivesNothing) {
  const Tensors small = {full({3}, 0.5, DType::Float64), ones({3}, DType::Float64)};
  Region region(small, {});
  call(region, small);
  EXPECT_TRUE(region.run(small).has_value());
  EXPECT_FALSE(region.run(Tensors{small[0] * 9, small[1]}).has_value());
}

TEST(Region, PathsThatPartWithoutACheckDoNotFit) {
  const Tensors inputs = {sample({3}, 1)};
  Region region(inputs, {});
  const auto add = [&](double factor, double limit) {
    PathRecorder recorder(inputs);
    const Tensors outputs = {inputs[0] * factor};
    EXPECT_EQ(static_cast<bool>(sum(outputs[0]) > limit), limit < 0);
    return region.add(recorder.finish(outputs).value(), 0);
  };
  EXPECT_TRUE(add(2, -1));
  EXPECT_FALSE(add(2, -1));
  EXPECT_FALSE(add(3, 100));
}

TEST(Window, TellsInterleavedViewsApart) {
  const int owner = 0;
  const Layout column({4}, {3});
  const Window first(&owner, column, 0);
  EXPECT_FALSE(first.meets({&owner, column, 1}));
  EXPECT_TRUE(first.meets({&owner, Layout::contiguous({3}), 5}));
  EXPECT_FALSE(first.place(&owner, Layout(), 4, false).has_value());
  const Placement odd = first.place(&owner, Layout({2}, {6}), 3, false).value();
  EXPECT_EQ(odd.offset, 1);
  EXPECT_EQ(odd.layout->strides[0], 2);
}

}  // namespace
}  // namespace finegrad::region
