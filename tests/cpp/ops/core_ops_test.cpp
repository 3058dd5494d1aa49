#include "tensor_testing.h"

namespace finegrad {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Tensor grid() { return reshape(to(arange(6), DType::Float32), {2, 3}); }

TEST(Views, ShareTheirBase) {
  const Tensor x = grid();
  transpose(x, 0, 1)[2] = 9;
  x[0][1] += 10;
  EXPECT_THAT(numbers(x), ElementsAre(0, 11, 9, 3, 4, 9));
}

TEST(Views, ReshapeCopiesOnlyWhereViewCannot) {
  const Tensor columns = transpose(grid(), 0, 1);
  EXPECT_THROW(view(columns, {6}), Error);
  EXPECT_THAT(numbers(reshape(columns, {-1})), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_EQ(&reshape(columns, {3, 1, 2}).storage(), &columns.storage());
}

TEST(Subscripts, TakeSlicesTensorsAndMasks) {
  const Tensor x = grid();
  EXPECT_THAT(numbers(x[{Slice{}, -1}]), ElementsAre(2, 5));
  EXPECT_THAT(numbers(x[{Ellipsis{}, tensor<int64_t>({2, 0})}]), ElementsAre(2, 0, 5, 3));
  EXPECT_THAT(numbers(x[x > 3]), ElementsAre(4, 5));
}

TEST(Subscripts, WriteThroughToTheirBase) {
  const Tensor x = zeros({4});
  const Tensor repeated = tensor<int64_t>({1, 1, -1});
  x[repeated] += 1;
  x[x == 0] = 5;
  EXPECT_THAT(numbers(x), ElementsAre(5, 1, 5, 1));
  scatter(x, 0, tensor<int64_t>({1, 1}), ones({2}), true);
  EXPECT_THAT(numbers(x), ElementsAre(5, 3, 5, 1));
}

TEST(Writes, ReadOverlappingValuesFirst) {
  const Tensor x = to(arange(4), DType::Float32);
  x[{Slice{1}}] = x[{Slice{0, -1}}];
  EXPECT_THAT(numbers(x), ElementsAre(0, 0, 1, 2));
}

TEST(Promotion, FollowsPyTorch) {
  EXPECT_EQ((arange(2) * 2).dtype(), DType::Int64);
  EXPECT_EQ((arange(2) / 2).dtype(), DType::Float32);
  EXPECT_EQ((ones({2}) * ones({}, DType::Float64)).dtype(), DType::Float32);
  EXPECT_EQ((arange(2) * ones({}, DType::Float64)).dtype(), DType::Float64);
  EXPECT_EQ(sum(ones({2}, DType::Bool)).dtype(), DType::Int64);
}

TEST(Errors, NameTheOpAndTheShapes) {
  EXPECT_THAT([] { ones({2}) + ones({3}); },
              ThrowsMessage<Error>(HasSubstr("add: shapes [2] and [3]")));
  EXPECT_THAT([] { matmul(grid(), grid()); },
              ThrowsMessage<Error>(HasSubstr("matmul: shapes [2, 3] and [2, 3]")));
  EXPECT_THAT([] { grid()[2]; }, ThrowsMessage<IndexError>(HasSubstr("of shape [2, 3]")));
  EXPECT_THROW(arange(2) += 0.5, Error);
}

TEST(Errors, LeaveTheTargetOfAWriteUnchanged) {
  const Tensor x = zeros({3});
  EXPECT_THROW(scatter(x, 0, tensor<int64_t>({0, 3}), ones({2})), IndexError);
  EXPECT_THAT(numbers(x), ElementsAre(0, 0, 0));
}

TEST(Errors, NameAGradientThatIsReadBeforeAnyHasArrived) {
  const Tensor w = sample_leaf({1}, 0);
  expect_error([&] { w.grad().item<double>(); }, "item: expected a tensor with values");
  expect_error([&] { w.grad().values<double>(); }, "got an undefined one");
}

TEST(Tensors, ThatAreUndefinedAreRefusedByOps) {
  const Tensor x = grid();
  const Tensor none;
  const std::function<void()> calls[] = {[&] { tanh(none); },
                                         [&] { mul(none, 0.1); },
                                         [&] { add(x, none); },
                                         [&] { x -= none; },
                                         [&] { none += x; },
                                         [&] { assign(x, none); },
                                         [&] { sum(none); },
                                         [&] { reshape(none, {1}); },
                                         [&] { unsqueeze(none, 0); },
                                         [&] { detach(none); },
                                         [&] { clone(none); },
                                         [&] { where(none, x, x); },
                                         [&] { stack(Tensors{none, none}, 0); },
                                         [&] { static_cast<void>(Tensor(x[none])); },
                                         [&] { none.backward(); },
                                         [&] { none.grad(); },
                                         [&] { none.clear_grad(); },
                                         [&] { Tensor().set_requires_grad(); }};
  for (const auto& call : calls) expect_error(call, "got an undefined one");
  expect_close(x, grid());
}

TEST(Integers, AreNotDividedByZero) {
  const Tensor x = arange(3);
  expect_error([&] { floor_divide(x, 0); }, "floor_divide: expected a divisor, got zero");
  expect_error([&] { trunc_divide(x, x); }, "expected a divisor");
  expect_error([&] { remainder(5, x); }, "expected a divisor");
  expect_error([&] { fmod(x, x); }, "expected a divisor");
  EXPECT_THAT(numbers(remainder(x + 4, x + 2)), ElementsAre(0, 2, 2));
  EXPECT_THAT(numbers(floor_divide(x + 1, 0.0)), testing::Each(INFINITY));
}

TEST(Tensors, PrintAsNestedLists) {
  EXPECT_EQ(testing::PrintToString(grid()), "[[0, 1, 2], [3, 4, 5]]");
}

TEST(Sizes, ThatOverflowAreRefused) {
  const Tensor x = ones({1});
  const Tensor wide = expand(x, {int64_t{1} << 62});
  expect_error([&] { cat(Tensors{wide, wide, wide, wide}, 0); }, "fits in 64 bits");
  expect_error([&] { pad(x, {INT64_MAX, INT64_MAX}, 0); }, "fits in 64 bits");
  expect_error([&] { pad(x, {INT64_MIN, 1}, 0); }, "cut no more than all");
  expect_error([&] { diag_embed(x, INT64_MIN); }, "fits in 64 bits");
  expect_error([&] { stack(Tensors{wide, wide, wide, wide}, 0); }, "too many elements");
  EXPECT_THROW(arange(int64_t{1} << 62), std::bad_alloc);
}

}  // namespace
}  // namespace finegrad
