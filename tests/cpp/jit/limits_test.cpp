// What happens when memory runs out, or a trace outgrows its cap.
#include <omp.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

#include "finegrad/trace/recorder.h"
#include "tensor_testing.h"

namespace finegrad {
namespace {

using testing::HasSubstr;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kIsSanitized = true;
#elif defined(__has_feature)
constexpr bool kIsSanitized = __has_feature(address_sanitizer) || __has_feature(thread_sanitizer);
#else
constexpr bool kIsSanitized = false;
#endif

constexpr int64_t kMegabyte = int64_t{1} << 20;
// Bools. The pool caches no block this large, so each asks the system.
constexpr int64_t kLarge = 300 * kMegabyte;

// Until the end of a scope, the process may map only so many more bytes. It starts no thread, whose
// stack would count.
class MemoryCap {
 public:
  explicit MemoryCap(int64_t spare) {
    omp_set_num_threads(1);
    getrlimit(RLIMIT_AS, &before_);
    int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlimit cap{static_cast<rlim_t>(pages * sysconf(_SC_PAGESIZE) + spare), before_.rlim_max};
    EXPECT_EQ(setrlimit(RLIMIT_AS, &cap), 0);
  }
  MemoryCap(const MemoryCap&) = delete;
  MemoryCap& operator=(const MemoryCap&) = delete;
  ~MemoryCap() {
    setrlimit(RLIMIT_AS, &before_);
    omp_set_num_threads(threads_);
  }

 private:
  rlimit before_{};
  int threads_ = omp_get_max_threads();
};

class UnderAMemoryCap : public testing::Test {
  void SetUp() override {
    if (kIsSanitized) GTEST_SKIP() << "a sanitizer ends the process when it cannot map memory";
  }
};

void expect_to_work() {
  auto loss = jit([](const Tensor& x) { return sum(x * x); });
  const Tensor x = sample_leaf({5}, 1);
  for (int call = 0; call < 3; ++call) expect_close(grad(Tensors{loss(x)}, Tensors{x})[0], 2 * x);
  EXPECT_TRUE(loss.replayed());
}

Tensor two_flags_among_many(const Tensor& x) {
  Tensor flags = zeros({kLarge}, DType::Bool);
  flags[5] = x[0] > 0;
  flags[kLarge - 1] = x[1] > 0;
  return flags;
}

TEST(Memory, AnImpossibleSizeIsBadAllocInAnOpAndInACall) {
  const auto huge = [](const Tensor& x) { return expand(x, {int64_t{1} << 60}) * 2; };
  EXPECT_THROW(huge(ones({1})), std::bad_alloc);
  auto jitted = jit(huge);
  for (int call = 0; call < 3; ++call) EXPECT_THROW(jitted(ones({1})), std::bad_alloc);
  expect_to_work();
}

TEST_F(UnderAMemoryCap, AnOpThrowsBadAllocAndLeavesItsOperandsAsTheyWere) {
  const Tensor x = sample_leaf({1}, 2);
  const Tensor y = exp(x);
  const MemoryCap cap(100 * kMegabyte);
  EXPECT_THROW(expand(y, {kLarge}) * 2, std::bad_alloc);
  y.backward();
  expect_close(x.grad(), exp(x));
  expect_to_work();
}

TEST_F(UnderAMemoryCap, ATapeThatFillsItIsBadAllocAndIsFreed) {
  const auto grow = [] {
    Tensor y = sample_leaf({1}, 3);
    for (int64_t i = 0; i < kLarge; ++i) y = y * y;
  };
  const MemoryCap cap(32 * kMegabyte);
  EXPECT_THROW(grow(), std::bad_alloc);
  expect_to_work();
}

// The first call is eager, the second is recorded and the third is replayed. The spare memory is
// also all that planning may take.
TEST_F(UnderAMemoryCap, EachKindOfCallThrowsBadAllocAndWorksOnceThereIsRoom) {
  auto flags = jit(two_flags_among_many);
  const Tensor x = ones({2});
  for (int call = 0; call < 3; ++call) {
    {
      const MemoryCap cap(100 * kMegabyte);
      EXPECT_THROW(flags(x), std::bad_alloc);
    }
    const MemoryCap cap(2 * kLarge);
    EXPECT_TRUE(flags(x)[kLarge - 1].item<bool>());
    EXPECT_EQ(flags.replayed(), call == 2);
  }
}

TEST_F(UnderAMemoryCap, ATraceThatDoesNotFitIsGivenUpAndTheCallGoesOn) {
  constexpr int kTurns = 1'000'000;
  auto count = jit([](const Tensor& step) {
    Tensor total = zeros({});
    for (int i = 0; i < kTurns; ++i) total += step;
    return total;
  });
  const MemoryCap cap(32 * kMegabyte);
  for (int call = 0; call < 3; ++call) EXPECT_EQ(count(ones({})).item<float>(), kTurns);
  EXPECT_THAT(count.reason(), HasSubstr("memory ran out"));
}

TEST(Trace, OnePastItsCapRunsEagerlyAndSaysSo) {
  if (kIsSanitized) GTEST_SKIP() << "the trace takes 2 GB even without a sanitizer";
  constexpr int64_t kTurns = kMaxInstructions + 1;
  auto count = jit([](const Tensor& step) {
    Tensor total = zeros({}, DType::Int64);
    for (int64_t i = 0; i < kTurns; ++i) total += step;
    return total;
  });
  for (int call = 0; call < 2; ++call)
    EXPECT_EQ(count(ones({}, DType::Int64)).item<int64_t>(), kTurns);
  EXPECT_FALSE(count.replayed());
  EXPECT_THAT(count.reason(), HasSubstr("longer than the cap of 16000000 ops"));
}

}  // namespace
}  // namespace finegrad
