#include "finegrad/kernels/row_arithmetic.h"

#include "support.h"

namespace finegrad::kernels {
namespace {

FINEGRAD_TEST_ON_EACH_TARGET(RowArithmetic);

constexpr int64_t kRows = 3;
constexpr int64_t kSize = 300;
constexpr int64_t kApart[kRows] = {200, 1, 100};
constexpr int64_t kOthers[kRows] = {7, 7, 30};

template <class T>
T plain(Op op, T x, T y) {
  if (op == Op::Add) return x + y;
  if (op == Op::Sub) return x - y;
  if (op == Op::Mul) return x * y;
  return op == Op::Div ? x / y : x;
}

template <class T>
void expect_plain_results(Op op, unsigned repeated, Ending ending, int64_t columns) {
  Values<T> x = small_numbers<T>(kSize);
  Values<T> y = small_numbers<T>(kSize) + T{4};
  Values<T> z = small_numbers<T>(kSize);
  Values<T> out = small_numbers<T>(kSize);
  Values<T> expected = out;
  for (int64_t r = 0; r < kRows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      const T term = plain(op, x[kOthers[r] + (repeated == 1 ? 0 : c)],
                           y[kApart[r] + (repeated == 2 ? 0 : c)]);
      if (ending == Ending::Store) expected[kApart[r] + c] = term;
      if (ending == Ending::Add) expected[kApart[r] + c] = z[kOthers[r] + c] + term;
      if (ending == Ending::RowTotals) expected[kApart[r]] += term;
      if (ending == Ending::ColumnTotals) expected[kApart[0] + c] += term;
    }
  }
  row_kernel(op, dtype_of<T>, repeated, ending)(
      {{&out[0], kApart}, {&x[0], kOthers}, {&y[0], kApart}, {&z[0], kOthers}}, kRows, columns);
  EXPECT_TRUE((out == expected).min()) << info(op).name << ' ' << repeated << ' ' << columns;
}

TEST_P(RowArithmetic, AgreesWithPlainLoopsAtEveryWidth) {
  const std::pair<Op, unsigned> forms[] = {
      {Op::Copy, 0}, {Op::Copy, 1}, {Op::Add, 0}, {Op::Add, 2}, {Op::Mul, 0}, {Op::Mul, 2},
      {Op::Sub, 0},  {Op::Sub, 1},  {Op::Sub, 2}, {Op::Div, 0}, {Op::Div, 1}, {Op::Div, 2}};
  for (const auto& [op, repeated] : forms) {
    std::vector endings = {Ending::Store, Ending::Add};
    if (op == Op::Copy || op == Op::Mul)
      endings.insert(endings.end(), {Ending::RowTotals, Ending::ColumnTotals});
    for (const Ending ending : endings) {
      for (const int64_t columns : {1, 2, 3, 7, 8, 15, 31, 32, 47, 95}) {
        expect_plain_results<float>(op, repeated, ending, columns);
        expect_plain_results<double>(op, repeated, ending, columns);
      }
    }
  }
}

}  // namespace
}  // namespace finegrad::kernels
