#include <gmock/gmock.h>

#include <thread>

#include "finegrad/finegrad.h"

namespace finegrad::track {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr int64_t kBatch = 48, kHidden = 56, kOutput = 12;

struct Defining : nn::Module {
  nn::Linear linear1{20, kHidden}, linear2{kHidden, kOutput};

  Tensor operator()(const Tensor& x) const {
    const Tensor q = relu(linear1(x));
    return linear2(q);
  }
  void members(nn::Members& add) override {
    add("linear1", linear1);
    add("linear2", linear2);
  }
};

std::vector<TensorRecord> activations(const Report& report, int64_t width) {
  std::vector<TensorRecord> found;
  for (const TensorRecord& tensor : report.tensors) {
    if (tensor.kind == Kind::Activation && tensor.shape == std::vector{kBatch, width}) {
      found.push_back(tensor);
    }
  }
  return found;
}

const TensorRecord& named(const Report& report, std::string_view name) {
  return report.tensors.at(std::ranges::find(report.tensors, name, &TensorRecord::name) -
                           report.tensors.begin());
}

std::vector<Access> backward_reads(const TensorRecord& tensor) {
  std::vector<Access> reads = tensor.accesses;
  std::erase_if(reads, [](const Access& access) {
    return access.phase != Phase::Backward || access.mode != Mode::Read;
  });
  return reads;
}

// The parameter says whether the step is replayed.
class DefiningStep : public testing::TestWithParam<bool> {
 protected:
  DefiningStep() {
    const auto loss = [&](const Tensor& x, const Tensor& y) { return mse_loss(model(x), y); };
    auto jitted = jit(model, loss);
    const auto step = [&] {
      for (const Tensor& parameter : model.parameters()) parameter.clear_grad();
      (GetParam() ? jitted(x, y) : loss(x, y)).backward();
      return model.linear1.weight.grad().values<float>();
    };
    for (int i = 0; i < 4; ++i) untracked = step();
    for (const Tensor& parameter : model.parameters()) parameter.clear_grad();
    Scope scope(model);
    tracked = step();
    report = scope.report();
    EXPECT_EQ(jitted.replayed(), GetParam());
  }

  Defining model;
  Tensor x = randn({kBatch, 20}), y = randn({kBatch, kOutput});
  std::vector<float> untracked, tracked;
  Report report;
};

TEST_P(DefiningStep, ChangesNoGradient) { EXPECT_EQ(tracked, untracked); }

TEST_P(DefiningStep, FreesInForwardWhatBackwardDoesNotNeed) {
  const TensorRecord p = activations(report, kHidden).at(0);
  EXPECT_EQ(p.module, "linear1");
  EXPECT_FALSE(p.saved() || p.idle);
  EXPECT_LT(p.freed.value(),
            std::ranges::find(report.ops, Phase::Backward, &OpRecord::phase)->start);
}

TEST_P(DefiningStep, ReadsTheSavedActivationInTheSecondLayerAndThenInRelu) {
  const TensorRecord q = activations(report, kHidden).at(1);
  EXPECT_EQ(q.saves.back().module, "linear2");
  const std::vector<Access> reads = backward_reads(q);
  ASSERT_EQ(reads.size(), 2);
  EXPECT_EQ(reads[0].module, "linear2");
  EXPECT_THAT(reads[1].op, HasSubstr("relu_backward"));
  EXPECT_EQ(q.idle.value().until, reads[0].start);
  EXPECT_GE(q.freed.value(), reads[1].end);
}

TEST_P(DefiningStep, SavesTheOutputInTheLoss) {
  std::vector<TensorRecord> saved = activations(report, kOutput);
  std::erase_if(saved, [](const TensorRecord& tensor) { return !tensor.saved(); });
  ASSERT_EQ(saved.size(), 1);
  EXPECT_EQ(saved[0].module, "linear2");
  EXPECT_THAT(saved[0].saves.at(0).op, HasSubstr(GetParam() ? "sub" : "mse_loss"));
}

TEST_P(DefiningStep, NamesParametersAndTheirGradients) {
  EXPECT_EQ(named(report, "linear2.bias").kind, Kind::Parameter);
  const TensorRecord& gradient = named(report, "linear2.weight.grad");
  EXPECT_EQ(gradient.kind, Kind::Gradient);
  EXPECT_EQ(gradient.nbytes, kOutput * kHidden * 4);
  EXPECT_EQ(gradient.accesses.at(0).module, "linear2");
}

TEST_P(DefiningStep, EndsWithOnlyInputsParametersAndGradientsInMemory) {
  const MemoryPoint& last = report.memory.back();
  EXPECT_EQ(last.bytes[static_cast<int>(Kind::Activation)], 0);
  EXPECT_EQ(last.bytes[static_cast<int>(Kind::Gradient)],
            last.bytes[static_cast<int>(Kind::Parameter)]);
  EXPECT_EQ(last.bytes[static_cast<int>(Kind::Input)], (x.numel() + y.numel()) * 4);
  EXPECT_GT(report.peak.total(), last.total());
}

INSTANTIATE_TEST_SUITE_P(EagerAndReplayed, DefiningStep, testing::Bool());

TEST(Scope, CountsViewsAsTheirBaseUnderTheUsersName) {
  const Tensor x = randn({4, 6}).set_requires_grad();
  Scope scope;
  const Tensor y = exp(x);
  scope.name(y[1], "powers");
  sum(y[0] * y[2]).backward();
  const Report report = scope.report();
  EXPECT_THAT(named(report, "powers").shape, ElementsAre(4, 6));
  EXPECT_EQ(named(report, "powers").saves.size(), 3);
}

TEST(Scope, TellsAWriteToAnOlderTensorFromTheMakingOfOne) {
  const Tensor older = zeros({3});
  Scope scope;
  older[0] = 1;
  const Report report = scope.report();
  ASSERT_EQ(report.tensors.size(), 1);
  EXPECT_EQ(report.tensors[0].kind, Kind::Input);
  EXPECT_EQ(report.tensors[0].accesses.at(0).mode, Mode::Write);
}

TEST(Scope, NamesAReductionAndGivesZerosTheirShape) {
  Scope scope;
  mean(zeros({3, 2}));
  const Report report = scope.report();
  EXPECT_THAT(named(report, "zeros").shape, ElementsAre(3, 2));
  EXPECT_EQ(named(report, "zeros").accesses.back().op, "mean");
}

TEST(Scope, SeesAMapAsOneOp) {
  const Tensor x = randn({64, 3}).set_requires_grad();
  Scope scope;
  const Tensor y = map([](const Tensor& row) { return tanh(row); }, 1, x);
  scope.name(y, "mapped");
  sum(y).backward();
  const Report report = scope.report();
  EXPECT_EQ(named(report, "mapped").op, "map");
  EXPECT_EQ(std::ranges::count(report.tensors, Kind::Input, &TensorRecord::kind), 1);
}

TEST(Scope, GivesAnOptimizerItsOwnPhase) {
  nn::Linear model(3, 2);
  nn::Adam adam(model.parameters(), {});
  Scope scope(model);
  sum(model(ones({4, 3}))).backward();
  adam.step();
  EXPECT_EQ(named(scope.report(), "weight").accesses.back().phase, Phase::Optimizer);
}

TEST(Scope, SeesAFreeOnAnotherThreadButNoOpThere) {
  Scope scope;
  Tensor made = ones({5});
  std::thread([moved = std::move(made)]() mutable { moved = exp(moved); }).join();
  const Report report = scope.report();
  ASSERT_EQ(report.tensors.size(), 1);
  EXPECT_TRUE(report.tensors[0].freed);
}

TEST(Scope, LeavesTensorsThatOutliveItToTheNext) {
  Tensor kept;
  {
    Scope first;
    kept = exp(randn({5}).set_requires_grad());
  }
  Scope second;
  sum(kept).backward();
  kept = Tensor();
  const TensorRecord record = second.report().tensors.at(0);
  EXPECT_TRUE(record.op.empty() && record.freed);
}

TEST(Scope, RecordsNothingAfterStopAndRefusesToNest) {
  Scope scope;
  EXPECT_THROW(Scope(), Error);
  const Tensor seen = ones({2});
  scope.stop();
  const Tensor unseen = exp(seen);
  scope.name(seen, "seen");
  EXPECT_THROW(scope.name(unseen, "unseen"), ValueError);
  EXPECT_EQ(scope.report().tensors.size(), 1);
}

TEST(Scope, StopsAtItsCapWithAWarning) {
  const Tensor x = zeros({2}).set_requires_grad();
  Scope scope(100);
  Tensor total = x;
  for (int i = 0; i < 500; ++i) total = total + sin(x);
  sum(total).backward();
  testing::internal::CaptureStderr();
  scope.stop();
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("cap of 100 events"));
  EXPECT_TRUE(scope.report().truncated);
  EXPECT_THAT(x.grad().values<float>(), ElementsAre(501, 501));
}

TEST(Scope, GoesOnAfterAnOpFails) {
  Scope scope;
  EXPECT_THROW(mse_loss(ones({2}), ones({3})), Error);
  exp(ones({2}));
  EXPECT_EQ(scope.report().ops.back().name, "exp");
}

}  // namespace
}  // namespace finegrad::track
