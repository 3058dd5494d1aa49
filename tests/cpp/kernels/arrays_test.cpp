// The tile kernels and the whole-array kernels over them, against plain loops on random layouts.
#include "finegrad/kernels/arrays.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/support.h"

namespace finegrad::kernels {
namespace {

FINEGRAD_TEST_ON_EACH_TARGET(Tiles);
FINEGRAD_TEST_ON_EACH_TARGET(Arrays);

template <class T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[random_between(0, std::ssize(choices) - 1)];
}

// An axis that stays within kReach of its origin. A table repeats some positions.
struct RandomAxis {
  static constexpr int64_t kReach = 1400;
  std::vector<int64_t> positions;
  Axis axis;

  explicit RandomAxis(int64_t other_count) {
    axis.count = one_of<int64_t>({1, 1, 2, 3, 4, 5, 8, 12, 37});
    axis.stride = one_of<int64_t>({0, 1, 1, 1, -1, 2, 38, -38, other_count});
    const bool listed = random_between(0, 3) == 0;
    for (int64_t i = 0; i < axis.count; ++i) {
      positions.push_back(listed ? random_between(-20, 20) : i * axis.stride);
    }
    axis.table = listed ? positions.data() : nullptr;
  }
};

template <class T>
void check_random_tile(Write write) {
  constexpr int64_t kOrigin = 2 * RandomAxis::kReach;
  constexpr int kDType = static_cast<int>(dtype_of<T>);
  const RandomAxis columns(3);
  const RandomAxis rows(columns.axis.count);
  static const Values<T> background = numbers_for<T>(Write::Product, 2 * kOrigin);
  Values<T> base = background;
  Values<T> expected = base;
  Values<T> tile = numbers_for<T>(write, rows.axis.count * columns.axis.count);
  std::vector<int64_t> places;
  for (const int64_t r : rows.positions) {
    for (const int64_t c : columns.positions) places.push_back(kOrigin + r + c);
  }
  for (size_t i = 0; i < places.size(); ++i) merge<T>(write, expected[places[i]], tile[i]);
  active.store[static_cast<int>(write)][kDType](&base[kOrigin], &tile[0], rows.axis, columns.axis);
  ASSERT_TRUE(equal(base, expected)) << "write " << static_cast<int>(write);

  active.load[kDType](&tile[0], &base[kOrigin], rows.axis, columns.axis);
  for (size_t i = 0; i < places.size(); ++i) ASSERT_EQ(tile[i], base[places[i]]);
}

TEST_P(Tiles, StoresAndLoadsMatchPlainLoops) {
  for_each_type([]<class T>(T) {
    for (const Write write : kWrites) {
      for (int i = 0; i < 200 && !HasFailure(); ++i) check_random_tile<T>(write);
    }
  });
}

TEST_P(Tiles, AddKeepsItsOrderWherePositionsRepeat) {
  const StoreKernel add = active.store[int(Write::Add)][int(DType::Float32)];
  Values<float> tile(24 * 24);
  for (float& value : tile) value = static_cast<float>(std::exp(random_real(-9, 9)));
  for (const int64_t row_stride : {0, 1, 2}) {
    for (const int64_t column_stride : {0, 1, 2}) {
      Values<float> base(100);
      Values<float> expected(100);
      for (int i = 0; i < 24 * 24; ++i) {
        expected[i / 24 * row_stride + i % 24 * column_stride] += tile[i];
      }
      add(&base[0], &tile[0], {24, row_stride, nullptr}, {24, column_stride, nullptr});
      EXPECT_TRUE(equal(base, expected));
    }
  }
}

TEST_P(Tiles, NanWinsAMaximumOrMinimumFromAnyPlace) {
  for (const Write write : {Write::Max, Write::Min}) {
    for (int place = 0; place < 150; ++place) {
      Values<float> tile = small_numbers<float>(150);
      tile[place] = NAN;
      float result = 0;
      active.store[int(write)][int(DType::Float32)](&result, &tile[0], {1, 0, nullptr},
                                                    {150, 0, nullptr});
      EXPECT_TRUE(std::isnan(result));
    }
  }
}

Dims random_shape() {
  Dims sizes;
  int64_t room = one_of<int64_t>({200, 200, 5000});
  for (int64_t rank = random_between(0, 4); rank > 0; --rank) {
    const int64_t size = std::min(room, one_of<int64_t>({1, 2, 3, 5, 12, 33, 70, 1100}));
    sizes.insert(static_cast<int>(random_between(0, sizes.size())), size);
    room /= size;
  }
  return sizes;
}

// A shape that stretches to `sizes`.
Dims shrunk(Dims sizes) {
  for (int64_t& size : sizes) size = random_between(0, 2) == 0 ? 1 : size;
  if (!sizes.empty() && sizes[0] == 1) sizes.erase(0);
  return sizes;
}

// Contiguous, or permuted and with gaps.
Layout random_layout(const Dims& sizes) {
  if (random_between(0, 2) == 0) return Layout::contiguous(sizes);
  Dims order;
  for (int dim = 0; dim < sizes.size(); ++dim) {
    order.insert(static_cast<int>(random_between(0, dim)), dim);
  }
  Dims strides = sizes;
  int64_t stride = one_of<int64_t>({1, 1, 2});
  for (const int64_t dim : order) {
    strides[dim] = stride;
    stride *= sizes[dim] + one_of<int64_t>({0, 0, 1});
  }
  return {sizes, strides};
}

template <class T>
struct Strided {
  Layout layout;
  Values<T> values;

  explicit Strided(const Layout& shape, Write write = Write::Sum, int64_t slack = 0)
      : layout(shape), values(numbers_for<T>(write, shape->extent + slack)) {}

  Array array() { return {reinterpret_cast<std::byte*>(&values[0]), layout.get(), dtype_of<T>}; }
  // Where its elements are, once it is stretched to `sizes`.
  std::vector<int64_t> places(const Dims& sizes) const {
    std::vector<int64_t> result;
    for_each_offset(sizes, layout.broadcast(sizes)->strides, 0,
                    [&](int64_t offset) { result.push_back(offset); });
    return result;
  }
  Values<T> elements(const Dims& sizes) const {
    const std::vector<int64_t> at = places(sizes);
    Values<T> result(at.size());
    for (size_t i = 0; i < at.size(); ++i) result[i] = values[at[i]];
    return result;
  }
  // Its memory after the elements `from` are written to it in order.
  Values<T> after(Write write, const Dims& sizes, const Values<T>& from) const {
    Values<T> result = values;
    const std::vector<int64_t> at = places(sizes);
    for (size_t i = 0; i < at.size(); ++i) merge<T>(write, result[at[i]], from[i]);
    return result;
  }
};

template <class T>
void check_map(const Dims& sizes) {
  Strided<T> out(random_layout(sizes));
  Strided<T> x(random_layout(sizes));
  Strided<T> y(random_layout(shrunk(sizes)));
  Strided<bool> flags(random_layout(shrunk(sizes)));
  const auto expect = [&](Op op, std::initializer_list<Array> in, const Values<T>& elements) {
    const Values<T> expected = out.after(Write::Store, sizes, elements);
    map(op, out.array(), {in.begin(), in.size()});
    EXPECT_TRUE(equal(out.values, expected)) << info(op).name << " " << sizes;
  };
  const Values<T> xs = x.elements(sizes);
  const Values<T> ys = y.elements(sizes);
  const Values<bool> chosen = flags.elements(sizes);
  Values<T> selected = ys;
  Values<T> ones(T{0}, ys.size());
  selected[chosen] = Values<T>(xs[chosen]);
  ones[chosen] = 1;
  expect(Op::Copy, {y.array()}, ys);
  expect(Op::Copy, {flags.array()}, ones);
  expect(Op::Copy, {x.array()}, xs);
  expect(Op::Sub, {out.array(), y.array()}, xs - ys);
  expect(Op::Where, {flags.array(), x.array(), y.array()}, selected);
}

TEST_P(Arrays, MapsOverAnyLayouts) {
  for (int i = 0; i < 150 && !HasFailure(); ++i) {
    check_map<float>(random_shape());
    check_map<int64_t>(random_shape());
  }
}

template <class T>
void check_combine(Write write, const Layout& to, const Layout& from) {
  const Dims sizes = broadcast_shapes("combine", to->sizes, from->sizes);
  Strided<T> out(to, write);
  Strided<T> in(from, write);
  const Values<T> expected = out.after(write, sizes, in.elements(sizes));
  combine(write, out.array(), in.array());
  EXPECT_TRUE(equal(out.values, expected)) << to->sizes << " from " << from->sizes;
}

TEST_P(Arrays, CombinesAndReducesOverAnyLayouts) {
  for_each_type([]<class T>(T) {
    for (const Write write : kWrites) {
      for (int i = 0; i < 30 && !HasFailure(); ++i) {
        const Dims sizes = random_shape();
        check_combine<T>(write, random_layout(i % 3 == 0 ? sizes : shrunk(sizes)),
                         random_layout(i % 5 == 0 ? shrunk(sizes) : sizes));
      }
    }
  });
}

TEST(LargeArrays, AreSharedAmongThreads) {
  const ThreadCount threads(5);
  check_map<float>({3, 301, 299});
  for (const Dims& kept : {Dims{}, Dims{700, 1, 1}, Dims{33, 1}, Dims{700, 1, 23}, Dims{23}}) {
    const Layout source = Layout::contiguous({700, 33, 23});
    check_combine<float>(Write::Sum, random_layout(kept), source);
    check_combine<int32_t>(Write::Min, random_layout(kept), source);
  }
  check_combine<double>(Write::Add, random_layout({600, 500}), Layout({600, 500}, {1, 600}));
  check_combine<double>(Write::Sum, Layout({9, 40000}, {40001, 1}), random_layout({9, 40000}));
}

TEST(LargeArrays, SumIntoADestinationThatOverlapsItself) {
  const ThreadCount threads(5);
  check_combine<float>(Write::Sum, Layout({600, 500}, {1, 1}), Layout::contiguous({600, 500}));
  check_combine<float>(Write::Sum, Layout({90, 90, 70}, {2, 0, 3}), random_layout({90, 90, 70}));
}

TEST(LargeArrays, HaveSumsAsAccurateAsPairwiseOnes) {
  constexpr int64_t kCount = 3 << 19;
  for (const Dims& strides : {Dims{3, 1}, Dims{1, kCount / 3}, Dims{0, 0}, Dims{2, 0}}) {
    Strided<float> in(Layout({kCount / 3, 3}, strides));
    Strided<float> out(Layout::contiguous({3}));
    in.values = 0.1F;
    out.values = 0;
    combine(Write::Sum, out.array(), in.array());
    EXPECT_NEAR(out.values[2] / (0.1F * (1 << 19)), 1, 1e-6) << strides;
  }
}

TEST(LargeArrays, MayHaveMoreElementsThanAnIntCounts) {
  constexpr int64_t kRows = (int64_t{1} << 16) + 1;
  constexpr int64_t kColumns = 1 << 15;
  Strided<int32_t> in(Layout({kRows, kColumns}, {0, 1}));
  Strided<int32_t> out(Layout::contiguous({kRows, 1}));
  in.values = 1;
  out.values = 0;
  combine(Write::Sum, out.array(), in.array());
  EXPECT_TRUE(equal(out.values, Values<int32_t>(kColumns, kRows)));
}

TEST(EmptyArrays, AreLeftAlone) {
  const Layout layout = Layout::contiguous({3, 0, 2});
  const Array empty = {nullptr, layout.get(), DType::Int64};
  Strided<int64_t> total{Layout()};
  const int64_t before = total.values[0];
  map(Op::Neg, empty, {&empty, 1});
  take(empty, empty, empty);
  put(Write::Add, empty, empty, empty);
  scan(Write::Sum, empty, empty);
  combine(Write::Sum, total.array(), empty);
  EXPECT_EQ(total.values[0], before);
}

TEST_P(Arrays, TakesAndPutsAtOffsetsInRowMajorOrder) {
  for (int i = 0; i < 200 && !HasFailure(); ++i) {
    const Dims sizes = random_shape();
    const Write write = kWrites[i % kWriteCount];
    Strided<int64_t> offsets(random_layout(shrunk(sizes)));
    offsets.values += 3;
    Strided<float> base(random_layout(shrunk(sizes)).broadcast(sizes), write, 8);
    Strided<float> other(random_layout(sizes), write);
    std::vector<int64_t> places = base.places(sizes);
    const Values<int64_t> moves = offsets.elements(sizes);
    Values<float> elements = other.elements(sizes);
    Values<float> expected = base.values;
    for (size_t p = 0; p < places.size(); ++p) {
      places[p] += moves[p];
      merge(write, expected[places[p]], elements[p]);
    }
    put(write, base.array(), offsets.array(), other.array());
    EXPECT_TRUE(equal(base.values, expected)) << sizes;

    for (size_t p = 0; p < places.size(); ++p) elements[p] = base.values[places[p]];
    const Values<float> taken = other.after(Write::Store, sizes, elements);
    take(other.array(), base.array(), offsets.array());
    EXPECT_TRUE(equal(other.values, taken)) << sizes;
  }
}

template <class T>
void check_lines(Dims outer) {
  const int64_t length = one_of<int64_t>({1, 2, 7, 70});
  Dims sizes = outer;
  sizes.push_back(length);
  Strided<T> in(random_layout(sizes));
  Strided<T> sums(random_layout(sizes));
  Strided<int64_t> found(random_layout(outer));
  const bool largest = random_between(0, 1) == 0;
  find_extreme(largest ? Write::Max : Write::Min, found.array(), in.array());
  scan(Write::Sum, sums.array(), in.array());
  Values<T> elements = in.elements(sizes);
  Values<int64_t> expected(found.layout->numel);
  for (size_t i = 0; i < expected.size(); ++i) {
    T* line = &elements[i * length];
    T* end = line + length;
    expected[i] = (largest ? std::max_element(line, end) : std::min_element(line, end)) - line;
    std::partial_sum(line, end, line);
  }
  EXPECT_TRUE(equal(found.elements(outer), expected));
  EXPECT_TRUE(equal(sums.elements(sizes), elements));
}

TEST(Lines, HaveAFirstExtremeAndRunningSums) {
  for_each_type([]<class T>(T) {
    for (int i = 0; i < 20; ++i) check_lines<T>(shrunk(random_shape()));
  });
}

TEST(Lines, HaveTheirFirstNanAsExtreme) {
  for (const int64_t length : {5, 500}) {
    Strided<float> in(Layout::contiguous({length}));
    Strided<int64_t> found{Layout()};
    in.values[2] = in.values[4] = NAN;
    find_extreme(Write::Min, found.array(), in.array());
    EXPECT_EQ(found.values[0], 2);
  }
}

TEST(Lines, HaveRunningProducts) {
  Strided<double> line(Layout::contiguous({4}));
  line.values = {2, -3, 0.5, 4};
  scan(Write::Product, line.array(), line.array());
  EXPECT_TRUE(equal(line.values, {2, -6, -3, -12}));
}

}  // namespace
}  // namespace finegrad::kernels
