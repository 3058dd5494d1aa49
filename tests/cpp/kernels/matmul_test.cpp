// Matrix products against the triple loop, and the threads that they and other kernels run on.
#include "finegrad/kernels/matmul.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "finegrad/kernels/threads.h"
#include "kernels/support.h"

namespace finegrad::kernels {
namespace {

FINEGRAD_TEST_ON_EACH_TARGET(Products);

enum class Order {
  Rows,
  Columns,
  PaddedRows,
  PaddedColumns,
  Gaps,
  Reversed,
  SameRows,
  SameColumns
};
constexpr int kDistinctOrders = 6;
constexpr int kOrders = 8;

template <class T>
struct Operand {
  int64_t down;
  int64_t across;
  int64_t origin;
  Values<T> values;

  Operand(int64_t rows, int64_t columns, Order order) {
    const int64_t strides[kOrders][2] = {
        {columns, 1},     {1, rows},      {columns + 3, 1}, {1, rows + 3},
        {2 * columns, 2}, {-columns, -1}, {0, 1},           {1, 0}};
    down = strides[static_cast<int>(order)][0];
    across = strides[static_cast<int>(order)][1];
    origin = order == Order::Reversed ? rows * columns : 0;
    values = small_numbers<T>(rows * std::abs(down) + columns * std::abs(across) + 1);
  }

  T* at(int64_t row, int64_t column) { return &values[0] + origin + row * down + column * across; }
  Matrix matrix() { return {at(0, 0), down, across}; }
};

template <class T>
testing::AssertionResult matches_loop(ProductShape shape, Operand<T> out, Operand<T> a,
                                      Operand<T> b, bool add) {
  Operand<T> expected = out;
  for (int64_t i = 0; i < shape.m; ++i) {
    for (int64_t j = 0; j < shape.n; ++j) {
      T sum = add ? *out.at(i, j) : 0;
      const T* row = a.at(i, 0);
      const T* column = b.at(0, j);
      for (int64_t t = 0; t < shape.k; ++t) sum += row[t * a.across] * column[t * b.down];
      *expected.at(i, j) = sum;
      if (!add) *out.at(i, j) = std::numeric_limits<T>::quiet_NaN();
    }
  }
  matmul(dtype_of<T>, shape, out.matrix(), a.matrix(), b.matrix(), add);
  return equal(out.values, expected.values)
         << " in " << shape.m << "x" << shape.n << "x" << shape.k << " with strides " << out.down
         << "," << out.across << " " << a.down << "," << a.across << " " << b.down << ","
         << b.across;
}

Order random_order(int choices) { return static_cast<Order>(random_between(0, choices - 1)); }

template <class T>
testing::AssertionResult random_product(ProductShape s, int orders) {
  return matches_loop<T>(s, {s.m, s.n, random_order(std::min(orders, kDistinctOrders))},
                         {s.m, s.k, random_order(orders)}, {s.k, s.n, random_order(orders)},
                         random_between(0, 1) == 0);
}

TEST_P(Products, SmallOnesMatchTheLoopForAnyStrides) {
  const int64_t sizes[] = {0, 1, 1, 1, 2, 3, 4, 7, 8, 13, 32, 47, 79};
  const auto size = [&] { return sizes[random_between(0, std::ssize(sizes) - 1)]; };
  for (int i = 0; i < 1000; ++i) {
    const ProductShape shape = {size(), size(), size()};
    ASSERT_TRUE(random_product<float>(shape, i % 2 == 0 ? 2 : kOrders));
    ASSERT_TRUE(random_product<double>(shape, i % 2 == 0 ? 2 : kOrders));
    if (i % 8 != 0) continue;
    ASSERT_TRUE(random_product<int32_t>(shape, kOrders));
    ASSERT_TRUE(random_product<int64_t>(shape, kOrders));
  }
}

TEST_P(Products, LargeAndThinOnesMatchTheLoopForAnyStrides) {
  const ThreadCount threads(3);
  const ProductShape shapes[] = {{171, 131, 203}, {211, 203, 201}, {1, 1, 300007},
                                 {1, 701, 503},   {701, 1, 503},   {601, 503, 1},
                                 {3, 40001, 5},   {40001, 3, 5},   {5, 3, 40001}};
  for (const ProductShape& shape : shapes) {
    for (const int orders : {1, 2, 4, kOrders}) {
      ASSERT_TRUE(random_product<float>(shape, orders));
      ASSERT_TRUE(random_product<double>(shape, orders));
    }
  }
}

TEST_P(Products, NanAndInfinitySpreadPastZeros) {
  const auto check = []<class T>(T, ProductShape s, Order order) {
    Operand<T> a(s.m, s.k, Order::Rows);
    Operand<T> b(s.k, s.n, order);
    a.values = 0;
    *b.at(0, 0) = INFINITY;
    *a.at(s.m - 1, s.k - 1) = NAN;
    EXPECT_TRUE(matches_loop<T>(s, {s.m, s.n, Order::Rows}, a, b, false));
  };
  for (const ProductShape& shape :
       {ProductShape{2, 2, 2}, {9, 21, 40}, {130, 130, 130}, {210, 210, 210}}) {
    check(float{}, shape, Order::Rows);
    check(double{}, shape, Order::Columns);
  }
}

TEST(Threads, AreNotUsedForLittleWorkOrInsideAParallelLoop) {
  EXPECT_EQ(threads_for(1000), 1);
  parallel_for(2, 2, [](int64_t, int64_t) { EXPECT_EQ(threads_for(int64_t{1} << 40), 1); });
}

TEST(Threads, AreAsManyAsOpenMpAllows) {
  const ThreadCount threads(3);
  EXPECT_EQ(threads_for(int64_t{1} << 40), 3);
}

TEST(Threads, CoverEachIndexOnce) {
  for (const int threads : {1, 2, 3, 50}) {
    std::vector<int> visits(37);
    parallel_for(37, threads, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) ++visits[i];
    });
    EXPECT_EQ(visits, std::vector<int>(37, 1));
  }
}

TEST(Threads, PassAnExceptionToTheCaller) {
  const auto body = [](int64_t begin, int64_t) {
    if (begin > 0) throw std::out_of_range("second part");
  };
  EXPECT_THROW(parallel_for(2, 2, body), std::out_of_range);
}

TEST(Threads, DoNotHangAForkedChild) {
  const ThreadCount threads(2);
  const auto products = [] {
    return random_product<float>({210, 210, 210}, 1) && random_product<float>({1, 900, 900}, 1);
  };
  ASSERT_TRUE(products());
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(products() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace finegrad::kernels
