#include "finegrad/kernels/rows.h"
#include "tensor_testing.h"

namespace finegrad {
namespace {

using testing::AllOf;
using testing::Gt;
using testing::HasSubstr;
using testing::Lt;

// Takes a [40, 6] and a [6, 6] leaf, and 40 indices below 6.
using Loop = Tensor (*)(const Tensor& x, const Tensor& w, const Tensor& k);

Tensor columns(const Tensor& x, const Tensor& w, const Tensor& /*k*/) {
  Tensor out = zeros({40}, DType::Float64);
  for (int64_t i = 0; i < 40; ++i) out[39 - i] = matmul(w[0], x[i]);
  return out;
}

Tensor scatter_add(const Tensor& x, const Tensor& w, const Tensor& k) {
  Tensor out = w * 2;
  for (int64_t i = 0; i < 40; ++i) out[i % 6][k[i]] += (1 - x[i][0]) * x[i][k[i]];
  return out;
}

Tensor running_sum(const Tensor& x, const Tensor& w, const Tensor& /*k*/) {
  Tensor total = w[0];
  for (int64_t i = 0; i < 40; ++i) total = total + x[i] * w[1][i % 6];
  return total;
}

Tensor scratch_matrix(const Tensor& x, const Tensor& w, const Tensor& /*k*/) {
  const Tensor scratch = eye(6, 6, DType::Float64);
  Tensors results;
  for (int64_t i = 0; i < 40; ++i) {
    scratch[0][1] = sin(x[i][0]);
    scratch[2] = x[i];
    results.push_back(sum(matmul(scratch, w), {0}));
  }
  return stack(results);
}

Tensor padded_stencil(const Tensor& x, const Tensor& /*w*/, const Tensor& /*k*/) {
  Tensors results;
  for (const Tensor& row : unbind(x)) {
    const Tensor padded = cat(Tensors{narrow(row, 0, 0, 1), row, narrow(row, 0, 5, 1)});
    results.push_back(tanh(narrow(padded, 0, 0, 6) - narrow(padded, 0, 2, 6)) * row);
  }
  return stack(results, 1);
}

Tensor recurrence(const Tensor& x, const Tensor& w, const Tensor& k) {
  Tensor states = zeros({41, 6}, DType::Float64);
  for (int64_t i = 0; i < 40; ++i)
    states[i + 1] = tanh(matmul(states[i], w) / 6 + log(x[i]) * w[k[i]]);
  return states;
}

Tensor stores_and_reads_at_indices(const Tensor& x, const Tensor& w, const Tensor& k) {
  Tensor table = clone(w);
  for (int64_t i = 1; i < 40; ++i) table[k[i]] = table[k[i - 1]] * 0.5 + x[i];
  return table;
}

Tensor sliding_window(const Tensor& x, const Tensor& w, const Tensor& /*k*/) {
  Tensor signal = zeros({45}, DType::Float64);
  for (int64_t i = 0; i < 40; ++i) narrow(signal, 0, i, 6) += x[i] * w[0];
  return signal * amax(signal);
}

Tensor gated_cell(const Tensor& x, const Tensor& w, const Tensor& /*k*/) {
  const Tensor wide = cat(Tensors{w, w * w});
  Tensor state = w;
  for (int64_t i = 0; i < 8; ++i) {
    const Tensor gates = matmul(state, transpose(wide, 0, 1)) / 6 + x[i][0];
    const Tensor draft = narrow(gates, 1, 0, 6) * sigmoid(narrow(gates, 1, 6, 6)) + exp(w);
    state = tanh(draft - mean(draft, {1}, true));
  }
  return state;
}

Tensor chain_of_numbers(const Tensor& x, const Tensor& w, const Tensor& /*k*/) {
  Tensor level = w[0][0];
  Tensor cost = zeros({}, DType::Float64);
  for (int64_t i = 0; i < 80; ++i) {
    const Tensor seen = x[i / 2][i % 2];
    cost = cost + level * seen;
    level = where(level > 1, -level, seen - level * w[1][1]) / 3 + w[2][2] * seen;
  }
  return cost;
}

struct Arguments {
  explicit Arguments(unsigned seed)
      : x(sample_leaf({40, 6}, seed)),
        w(sample_leaf({6, 6}, seed + 100)),
        k(sample_indices({40}, -6, 6, seed)) {}
  Tensor x, w, k;
};

// Returns the steps of the forward plan.
int64_t expect_replay_to_agree(Loop loop, Passes passes = {}) {
  Jitted<Loop> jitted(loop, passes);
  for (unsigned call = 0; call < 5; ++call) {
    const auto [x, w, k] = Arguments(call);
    const Tensor got = jitted(x, w, k);
    EXPECT_EQ(jitted.replayed(), call >= 2) << jitted.reason();
    const Tensor expected = loop(x, w, k);
    expect_close(got, expected);
    const Tensors found = gradients(got, {x, w});
    const Tensors wanted = gradients(expected, {x, w});
    for (size_t i = 0; i < 2; ++i) expect_close(found[i], wanted[i]);
  }
  EXPECT_GT(jitted.plan()->backward_summary().steps, 0);
  return jitted.plan()->forward_summary().steps;
}

TEST(Jit, AgreesWithEagerUnderEveryChoiceOfPasses) {
  for (const Loop loop :
       {columns, scatter_add, running_sum, scratch_matrix, padded_stencil, recurrence,
        stores_and_reads_at_indices, sliding_window, gated_cell, chain_of_numbers}) {
    for (unsigned off = 0; off < 32; ++off) {
      SCOPED_TRACE(off);
      expect_replay_to_agree(
          loop, {(off & 1) == 0, (off & 2) == 0, (off & 4) == 0, (off & 8) == 0, (off & 16) == 0});
    }
  }
}

TEST(Jit, RunsIndependentTurnsOfALoopAsAFewSteps) {
  for (const Loop loop :
       {columns, scatter_add, running_sum, scratch_matrix, padded_stencil, sliding_window}) {
    EXPECT_LE(expect_replay_to_agree(loop), 10);
  }
}

TEST(Jit, KeepsTheOrderOfARunningSum) {
  auto total = jit([](const Tensor& x) {
    Tensor sum = zeros({});
    for (const Tensor& term : unbind(x)) sum = sum + term;
    return sum;
  });
  const Tensor terms = ones({64});
  terms[0] = 1e8;
  terms[62] = -1e8;
  for (int call = 0; call < 3; ++call) EXPECT_EQ(total(terms).item<float>(), 1);
  EXPECT_TRUE(total.replayed());
}

TEST(Jit, KeepsTheOrderOfAdditionsToRowsThatOverlap) {
  auto total = jit([](const Tensor& x) {
    Tensor signal = zeros({44});
    for (int64_t i = 0; i < 12; ++i) narrow(signal, 0, 11 - i, 33) += x[i];
    return signal;
  });
  const Tensor terms = ones({12, 33});
  terms[0] = 1e8;
  terms[10] = -1e8;
  const Tensor expected = total(terms);
  for (int call = 0; call < 2; ++call) expect_close(total(terms), expected, 0);
  EXPECT_TRUE(total.replayed());
}

std::string plan_of(Tensor (*loop)(const Tensor&), const Dims& shape) {
  auto jitted = jit(loop);
  for (unsigned call = 0; call < 3; ++call) {
    const Tensor x = sample_leaf(shape, call);
    const NoGrad forward_only;
    expect_close(jitted(x), loop(x));
  }
  return jitted.plan()->describe();
}

TEST(Jit, RunsEachTurnOfALinearRecurrenceAsOneScalarOp) {
  const auto decay = [](const Tensor& x) {
    Tensor level = x[0];
    for (const Tensor& seen : unbind(x)) level = log(seen) + level * x[1];
    return level;
  };
  EXPECT_THAT(plan_of(decay, {100}), HasSubstr("scalars, 100 ops"));
}

TEST(Jit, NeedsNoTableForNestedLoopsOrForTheStatesOfARecurrence) {
  const auto nested = [](const Tensor& x) {
    Tensor out = zeros({10, 10}, DType::Float64);
    for (int64_t i = 0; i < 90; ++i) out[i / 9][i % 9] = x[i / 9] * x[20 + i % 9];
    return out;
  };
  const auto states = [](const Tensor& x) {
    Tensor state = x[7];
    Tensors costs;
    for (const Tensor& seen : unbind(x)) {
      costs.push_back(exp(state));
      state = tanh(state * seen);
      state = state * state + state;
    }
    return stack(costs);
  };
  EXPECT_THAT(plan_of(nested, {30}), testing::Not(HasSubstr("table")));
  EXPECT_THAT(plan_of(states, {300}), testing::Not(HasSubstr("table")));
}

TEST(Jit, BatchesALoopOverWideTensorsAFewTurnsAtATime) {
  const auto centred = [](const Tensor& x) {
    Tensor total = zeros({x.size(1)}, DType::Float64);
    for (const Tensor& row : unbind(x)) {
      const Tensor wave = row * 3;
      total = total + (wave - mean(wave)) * wave;
    }
    return total;
  };
  auto jitted = jit(centred);
  const Tensor x = sample({300, 4096}, 0);
  const Tensor expected = jitted(x);
  for (int call = 0; call < 2; ++call) expect_close(jitted(x), expected, 1e-9);
  EXPECT_TRUE(jitted.replayed());
  EXPECT_THAT(jitted.plan()->forward_summary().steps, AllOf(Gt(12), Lt(60)));
}

TEST(Jit, ChecksIndicesAtEachReplay) {
  Jitted<Loop> jitted(scatter_add);
  const auto [x, w, k] = Arguments(0);
  for (int call = 0; call < 3; ++call) jitted(x, w, k);
  k[17] = 6;
  EXPECT_THROW(jitted(x, w, k), IndexError);
  k[17] = 5;
  expect_close(jitted(x, w, k), scatter_add(x, w, k));
  EXPECT_TRUE(jitted.replayed());
}

TEST(Jit, RunsEagerlyWhenABranchGoesTheOtherWay) {
  auto branch = jit([](const Tensor& x) { return x[0] > 0 ? x * 2 : x * 3; });
  for (int call = 0; call < 3; ++call) branch(ones({1}));
  EXPECT_TRUE(branch.replayed());
  EXPECT_EQ(branch(-ones({1})).item<float>(), -3);
  EXPECT_THAT(branch.reason(), HasSubstr("has changed"));
}

TEST(Jit, KeepsAPlanForEachValueOfAPlainArgument) {
  auto scale = jit([](const Tensors& parts, int factor) { return Tensors{parts[1] * factor}; });
  for (const int factor : {2, 3, 2, 3, 2, 3}) {
    EXPECT_EQ(scale(Tensors{zeros({}), ones({})}, factor)[0].item<float>(), factor);
  }
  EXPECT_TRUE(scale.replayed());
}

TEST(Jit, StaysEagerWithACapturedTensorOrAWrittenArgument) {
  Tensor captured = ones({});
  auto capturing = jit([&](const Tensor& x) { return x * captured; });
  auto writing = jit([](const Tensor& x) {
    x += 1;
    return x * 1;
  });
  const Tensor counter = zeros({});
  for (int call = 1; call < 5; ++call) {
    captured = full({}, call);
    EXPECT_EQ(capturing(ones({})).item<float>(), call);
    EXPECT_EQ(writing(counter).item<float>(), call);
  }
  EXPECT_THAT(capturing.reason(), HasSubstr("neither one of its inputs"));
  EXPECT_THAT(writing.reason(), HasSubstr("writes to an argument"));
}

TEST(Jit, ReturnsAnArgumentsOwnMemoryAfterAFirstCallThatThrew) {
  auto pick = jit([](const Tensor& x, const Tensor& k) -> Tensor { return x[k]; });
  const Tensor x = zeros({2});
  EXPECT_THROW(pick(x, full({}, 2, DType::Int64)), IndexError);
  pick(x, full({}, 1, DType::Int64)) += 1;
  EXPECT_EQ(x[1].item<float>(), 1);
}

TEST(Jit, LetsSeveralForwardsPrecedeTheirBackwards) {
  Jitted<Loop> jitted(recurrence);
  std::vector<std::pair<Arguments, Tensor>> calls;
  for (unsigned call = 0; call < 6; ++call) {
    const Arguments given(call);
    calls.emplace_back(given, jitted(given.x, given.w, given.k));
  }
  for (const auto& [given, output] : calls) {
    expect_close(gradients(output, {given.w})[0],
                 gradients(recurrence(given.x, given.w, given.k), {given.w})[0]);
  }
}

TEST(Jit, DifferentiatesTwiceAfterAReplay) {
  Jitted<Loop> jitted(recurrence);
  const Arguments given(0);
  const auto second = [&](const Tensor& output) {
    return gradients(gradients(output, {given.x}, {.create_graph = true})[0], {given.w})[0];
  };
  for (int call = 0; call < 3; ++call) {
    expect_close(second(jitted(given.x, given.w, given.k)),
                 second(recurrence(given.x, given.w, given.k)));
  }
  EXPECT_TRUE(jitted.replayed());
}

TEST(Jit, GivesBothGradientsOfALargeProductInOnePass) {
  auto scale = jit([](const Tensor& x, const Tensor& gate) { return x * gate; });
  for (unsigned call = 0; call < 4; ++call) {
    const Tensors leaves = {sample_leaf({70, 1000}, call), sample_leaf({70, 1}, call + 9)};
    const Tensors found = gradients(scale(leaves[0], leaves[1]), leaves);
    const Tensors wanted = gradients(leaves[0] * leaves[1], leaves);
    for (size_t i = 0; i < 2; ++i) expect_close(found[i], wanted[i], 1e-9);
  }
  EXPECT_EQ(scale.plan()->backward_summary().steps, 2);  // after a fill of the gate's with zeros
}

TEST(Jit, KeepsALeafMadeOfAnIndexedRowInItsMemory) {
  auto descend = jit([](const Tensor& table, const Tensor& k) {
    Tensor copy = clone(table);
    const Tensor row = detach(copy[k]).set_requires_grad();
    const NoGrad update;
    row -= 1;
    return copy;
  });
  for (const int k : {0, 0, 0, 0, 1, 1}) {
    EXPECT_EQ(descend(zeros({2}), full({}, k, DType::Int64))[k].item<float>(), -1);
  }
}

TEST(Jit, StoresIntoOverlappingElementsAsTheEagerCallDoes) {
  auto store = jit([](const Tensor& x) {
    Tensor y = clone(x);
    const Tensor windows = restride(y, {3, 2}, {1, 1});
    assign(windows, windows + 1);
    return y;
  });
  for (int call = 0; call < 3; ++call) expect_close(store(zeros({4})), ones({4}));
  EXPECT_TRUE(store.replayed());
}

TEST(Jit, SumsProductsOfRowsOfAnyLengthOnEachSimdTarget) {
  const auto mix = [](const Tensor& x, const Tensor& w) {
    Tensor total = x[0];
    for (int64_t i = 1; i < 30; ++i) total = total + x[i * i % 7] * w[i];
    return total + sum(x * x, {1})[3] + sum(x[1] * w[0]);
  };
  for (const std::string& target : kernels::simd_targets()) {
    kernels::use_simd_target(target);
    for (const int64_t width : {16, 37, 1100}) {
      auto jitted = jit(mix);
      for (unsigned call = 0; call < 4; ++call) {
        const Tensors leaves = {sample_leaf({7, width}, call), sample_leaf({30}, call + 9)};
        const Tensor got = jitted(leaves[0], leaves[1]);
        const Tensor expected = mix(leaves[0], leaves[1]);
        expect_close(got, expected, 1e-9);
        const Tensors found = gradients(got, leaves);
        const Tensors wanted = gradients(expected, leaves);
        for (size_t i = 0; i < 2; ++i) expect_close(found[i], wanted[i], 1e-7);
      }
      EXPECT_TRUE(jitted.replayed());
    }
  }
  kernels::use_simd_target(kernels::simd_targets()[0]);
}

TEST(Jit, PlansOnlyTheGradientsAskedFor) {
  Jitted<Loop> jitted(running_sum);
  const auto [x, w, k] = Arguments(0);
  for (int call = 0; call < 3; ++call) gradients(jitted(x, w, k), {x, w});
  const int64_t both = jitted.plan()->backward_summary().ops;
  gradients(jitted(x, w, k), {x});
  EXPECT_LT(jitted.plan()->backward_summary().ops, both);
}

}  // namespace
}  // namespace finegrad
