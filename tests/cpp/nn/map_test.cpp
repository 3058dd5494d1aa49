// `map`, and loops over spans.
#include <omp.h>

#include <atomic>
#include <mutex>
#include <set>
#include <thread>

#include "tensor_testing.h"

namespace finegrad {
namespace {

// Whatever the machine has, and a number that divides few counts.
[[gnu::constructor]] void use_three_threads() { omp_set_num_threads(3); }

Tensors step(const Tensors& in) {
  Tensor h = tanh(matmul(in[2], in[0])) * in[1];
  if (in[1] > 1) h[0] = h[1] * h[1];
  return {h, argmax(h), sum(in[0])};
}

Tensors arguments() {
  return {sample_leaf({2, 5, 3}, 1), sample_leaf({2, 5}, 2), sample_leaf({2, 3}, 3)};
}

Tensors mapped(const Tensors& in) { return map(step, 2, {in[0], in[1]}, {in[2]}); }

TEST(Map, GivesThePlainLoopsResultsAndGradients) {
  const Tensors in = arguments();
  const Tensors got = mapped(in);
  const Tensors want = {zeros({2, 5, 2}, DType::Float64), zeros({2, 5}, DType::Int64),
                        zeros({2, 5}, DType::Float64)};
  for (int64_t i = 0; i < 2; ++i) {
    for (int64_t j = 0; j < 5; ++j) {
      const Tensors one = step({in[0][i][j], in[1][i][j], in[2]});
      for (size_t k = 0; k < 3; ++k) want[k][i][j] = one[k];
    }
  }
  for (size_t k = 0; k < 3; ++k) expect_close(got[k], want[k]);
  for (const size_t k : {0, 2, 0}) {
    const Tensors found = gradients(got[k], in, {.retain_graph = true});
    const Tensors expected = gradients(want[k], in, {.retain_graph = true});
    for (size_t i = 0; i < 3; ++i) expect_close(found[i], expected[i]);
  }
}

TEST(Map, HasSecondDerivativesEvenIfItsArgumentsAreOneTensor) {
  const auto product = [](const Tensors& in) { return Tensors{sin(in[0]) * in[1] * sum(in[2])}; };
  const auto slopes = [&](const Tensors& in) {
    const Tensor y = map(product, 1, {in[0], in[0]}, {exp(in[0])})[0];
    Tensor first = gradients(y, in, {.create_graph = true})[0];
    expect_close(first, gradients(y, in, {.retain_graph = true})[0]);
    return first;
  };
  gradcheck(slopes, {sample_leaf({3, 2}, 1)});
}

TEST(Map, RunsBothPassesOnEveryThreadInTheCallersModes) {
  std::mutex mutex;
  std::set<std::thread::id> threads[2];
  const auto note = [&](int pass, const Tensor& x) {
    const std::lock_guard lock(mutex);
    threads[pass].insert(std::this_thread::get_id());
    return Tensors{x * 2};
  };
  const auto f = custom_function(
      "noted", [&](const Tensors& in, Tensors&) { return note(0, in[0]); },
      [&](const FunctionContext& context) { return note(1, context.grads[0]); });
  sum(map(f, 1, {sample_leaf({9}, 1)})[0]).backward();
  EXPECT_THAT(threads, testing::Each(testing::SizeIs(3)));

  const NoGrad no_grad;
  const auto mode = [](const Tensor&) { return full({}, modes.grad_enabled, DType::Bool); };
  EXPECT_FALSE(any(map(mode, 1, ones({9}))));
}

TEST(Map, PassesOnTheExceptionOfTheFirstSliceThatThrows) {
  const auto fussy = [](const Tensor& x) {
    if (x > 3) throw std::out_of_range(std::to_string(x.item<int64_t>()));
    return x;
  };
  const Tensor x = to(arange(9), DType::Float64).set_requires_grad();
  const auto from_four = testing::ThrowsMessage<std::out_of_range>(testing::StrEq("4"));
  EXPECT_THAT([&] { map(fussy, 1, x); }, from_four);
  const auto f = custom_function(
      "fussy", [](const Tensors& in, Tensors& saved) { return saved = in; },
      [&](const FunctionContext& context) { return Tensors{fussy(context.saved[0])}; });
  const Tensor total = sum(map(f, 1, {x})[0]);
  EXPECT_THAT([&] { total.backward(); }, from_four);
}

TEST(Map, RefusesSlicesThatDifferAndWritesToArguments) {
  const Tensor x = arange(4);
  expect_error([&] { map([](const Tensor& n) { return ones({n.item<int64_t>() / 3}); }, 1, x); },
               "float32 [1] from slice 3 and float32 [0] from the first");
  expect_error([&] { map([](const Tensor& n) { return n += 1, n; }, 1, x); },
               "wrote to an argument");
  expect_error([&] { map(step, 1, {x, ones({3})}); }, "share their leading dimensions");
  expect_error([&] { map(relu, 2, x); }, "share their leading dimensions");
  expect_error([&] { map(relu, 1, ones({0})); }, "expected a slice");
}

TEST(Map, KeepsItsGradientWhenAnInputIsOverwritten) {
  const Tensor leaf = sample_leaf({3, 4}, 1);
  const Tensor x = clone(leaf);
  const Tensor y = map(square, 1, transpose(x, 0, 1));
  x *= 0;
  sum(y).backward();
  expect_close(leaf.grad(), 2 * leaf);
}

TEST(Map, RunsInTurnIfTheFunctionCapturesATensor) {
  Tensor w = sample_leaf({}, 1);
  const auto caller = std::this_thread::get_id();
  const auto scaled = [&](const Tensor& x) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    return x * w;
  };
  sum(map(scaled, 1, ones({6}, DType::Float64))).backward();
  EXPECT_EQ(w.grad().item<double>(), 6);
  sum(map([&](const Tensor&) { return w; }, 1, ones({4}))).backward();
  EXPECT_EQ(w.grad().item<double>(), 10);
}

// Counts the visits to a piece of code that come from other threads than the one that made this.
struct Strangers {
  std::thread::id owner = std::this_thread::get_id();
  std::atomic<int> count = 0;
  void check() { count += std::this_thread::get_id() != owner ? 1 : 0; }
};

Tensor counting(int64_t count) { return to(arange(count), DType::Float64).set_requires_grad(); }

TEST(Map, KeepsOtherThreadsFromATensorThatOnlyLaterSlicesCapture) {
  for (const bool reads_a_number : {false, true}) {
    const Tensor w = sample_leaf({2}, 1);
    Strangers strangers;
    const auto scaled = [&](const Tensor& x) {
      if (reads_a_number ? x.item<double>() < 50 : static_cast<bool>(x < 50)) return x * 1;
      strangers.check();
      return x * w[1];
    };
    const Tensor x = counting(300);
    sum(map(scaled, 1, x)).backward();
    EXPECT_EQ(strangers.count, 0);
    expect_close(w.grad()[1], sum(slice(x, 0, 50, 300)));
    expect_close(x.grad(), where(x < 50, 1, w[1]));
  }
}

TEST(Map, KeepsOtherThreadsFromATensorThatABackwardCaptures) {
  const Tensor slope = sample({}, 1);
  for (const double from : {0, 50}) {
    Strangers strangers;
    const auto f = custom_function(
        "steep", [](const Tensors& in, Tensors& saved) { return saved = in; },
        [&](const FunctionContext& context) {
          if (context.saved[0] < from) return Tensors{context.grads[0]};
          strangers.check();
          return Tensors{context.grads[0] * slope};
        });
    const Tensor x = counting(300);
    sum(map(f, 1, {x})[0]).backward();
    EXPECT_EQ(strangers.count, 0);
    expect_close(x.grad(), where(x < from, 1, slope));
  }
}

TEST(Map, NoticesACapturedTensorThatIsOnlyViewedOrHandedToACustomFunction) {
  const Tensor w = sample_leaf({2}, 1);
  const auto first_of_two = custom_function(
      "first", [](const Tensors& in, Tensors&) { return Tensors{in[0] * 1}; },
      [](const FunctionContext& context) { return Tensors(2, context.grads[0]); });
  Strangers strangers;
  map([&](const Tensor& x) { return strangers.check(), w[0], x; }, 1, counting(30));
  const auto handed = [&](const Tensor& x) { return strangers.check(), first_of_two({x, w})[0]; };
  sum(map(handed, 1, sample_leaf({30, 2}, 2))).backward();
  EXPECT_EQ(strangers.count, 0);
  expect_close(w.grad(), full({2}, 30, DType::Float64));
}

TEST(Map, RunsEachArmOfABranchOnSeveralThreadsThroughInnerMapsAndJits) {
  Strangers strangers[2];
  auto doubled = jit([](const Tensor& x) { return x * 2; });
  const auto loss = [&](const Tensor& x) {
    const bool is_odd = static_cast<bool>(remainder(x, 2) == 1);
    const Tensor label = to(x > 20, DType::Int64);
    const Tensor cost = nll_loss(map(neg, 1, expand(x, {2})), label);
    strangers[is_odd ? 1 : 0].check();
    return is_odd ? doubled(cost) : cost;
  };
  const Tensor x = counting(60);
  const Tensor y = map(loss, 1, x);
  expect_close(y, x * (1 + remainder(x, 2)));
  sum(y).backward();
  expect_close(x.grad(), 1 + remainder(x, 2));
  EXPECT_GE(strangers[0].count, 15);
  EXPECT_GE(strangers[1].count, 15);
}

TEST(Map, IsRightForAFunctionThatCatchesEveryException) {
  const auto guarded = [](const Tensor& x) {
    try {
      return x < 10 ? x * 2 : x * 3;
    } catch (...) {
      return x * 0;
    }
  };
  const Tensor x = counting(30);
  expect_close(map(guarded, 1, x), where(x < 10, x * 2, x * 3));
}

// The running sum of each row, or with `reversed` from its end.
SpanLoop<double> running_sums(bool reversed) {
  return {"running sums", [=](InputSpans<double> in, OutputSpans<double> out) {
            const int64_t columns = in[0].shape.back();
            for (int64_t i = 0; i < std::ssize(in[0]); ++i) {
              for (int64_t j = i - i % columns; j <= i; ++j) {
                out[0][reversed ? j : i] += in[0][reversed ? i : j];
              }
            }
          }};
}

std::function<Tensors(const Tensors&)> running_sum() {
  return custom_function(
      "running sum",
      [loop = running_sums(false)](const Tensors& in, Tensors&) {
        return loop(in, {in[0].shape()});
      },
      [loop = running_sums(true)](const FunctionContext& context) {
        return loop({context.grads[0]}, {context.grads[0].shape()});
      });
}

TEST(SpanLoop, IsReplayedInsideAMapOnSlicesOfAnyStrides) {
  auto replayed =
      jit([f = running_sum()](const Tensor& x) { return map(f, 1, {permute(x, {2, 1, 0})})[0]; });
  for (unsigned seed = 0; seed < 5; ++seed) {
    const Tensor x = sample_leaf({10, 10, 130}, seed);
    const Tensor got = replayed(x);
    const Tensor want = cumsum(permute(x, {2, 1, 0}), -1);
    expect_close(got, want);
    expect_close(gradients(got, {x})[0], gradients(want, {x})[0]);
  }
  EXPECT_TRUE(replayed.replayed()) << replayed.reason();
}

TEST(SpanLoop, NeverDropsAGradientSilently) {
  const Tensor x = sample_leaf({3}, 1);
  expect_error([&] { running_sums(false)({x}, {x.shape()}); }, "has no derivative");
  const Tensor y = square(running_sum()({x})[0]);
  expect_error([&] { gradients(y, {x}, {.create_graph = true}); }, "has no derivative");
  expect_error([&] { running_sum()({ones({3})}); }, "expected tensors of float64, got float32");
}

}  // namespace
}  // namespace finegrad
