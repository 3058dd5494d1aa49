#include "finegrad/tensor/layout.h"

#include <gtest/gtest.h>

#include <thread>

#include "finegrad/tensor/error.h"
#include "finegrad/tensor/pool.h"

namespace finegrad {
namespace {

TEST(Layout, TellsContiguousDenseGappedAndOverlappingApart) {
  EXPECT_TRUE(Layout({2, 1, 3}, {3, 77, 1})->contiguous);
  const Layout transposed({3, 2}, {1, 3});
  EXPECT_TRUE(transposed->dense && !transposed->contiguous);
  const Layout gapped({2, 2}, {4, 1});
  EXPECT_FALSE(gapped->dense || gapped->may_overlap());
  EXPECT_EQ(gapped->extent, 6);
  EXPECT_TRUE(Layout({2, 2}, {1, 1})->may_overlap());
  EXPECT_TRUE(Layout({2, 2}, {0, 3})->may_overlap());
}

TEST(Layout, DenseLikeKeepsTheOrderOfDimensions) {
  EXPECT_TRUE(Layout::dense_like(Layout({2, 3}, {2, 20})) == Layout({2, 3}, {1, 2}));
}

TEST(Layout, StaysRightOnceTheTableOfInternedLayoutsIsFull) {
  for (int64_t size = 1; size < 40000; ++size) {
    const Layout layout = Layout::contiguous({2, size});
    ASSERT_TRUE(layout == Layout({2, size}, {size, 1}));
    ASSERT_FALSE(layout == Layout({2, size}, {size + 1, 1}));
    ASSERT_TRUE(layout.without(0) == Layout::contiguous({size}));
  }
}

TEST(Layout, RefusesSizesThatAreNegativeOrOverflow) {
  EXPECT_THROW(Layout::contiguous({2, -1}), Error);
  EXPECT_THROW(Layout::contiguous({int64_t{1} << 40, int64_t{1} << 40}), Error);
  EXPECT_THROW(Dims::filled(kMaxRank + 1, 1), Error);
}

TEST(Storage, AnImpossibleSizeIsBadAlloc) {
  EXPECT_THROW(Storage::allocate(DType::Float64, int64_t{1} << 62), std::bad_alloc);
}

TEST(Pool, BlocksStayApartAsSlabsComeAndGo) {
  std::vector<size_t*> blocks(400'000);
  for (const size_t stride : {1, 3, 2}) {
    for (size_t i = 0; i < blocks.size(); ++i) {
      if (blocks[i] == nullptr) blocks[i] = new (pool::allocate(96)) size_t(i);
    }
    for (size_t i = 0; i < blocks.size(); ++i) ASSERT_EQ(*blocks[i], i);
    for (size_t i = 0; i < blocks.size(); i += stride)
      pool::release(std::exchange(blocks[i], nullptr), 96);
  }
  for (size_t* block : blocks) {
    if (block != nullptr) pool::release(block, 96);
  }
}

TEST(Pool, ABlockMayBeFreedByAnotherThread) {
  for (const size_t bytes : {size_t{40}, size_t{5000}}) {
    void* block = nullptr;
    std::thread([&] { *static_cast<int*>(block = pool::allocate(bytes)) = 7; }).join();
    EXPECT_EQ(*static_cast<int*>(block), 7);
    pool::release(block, bytes);
  }
}

}  // namespace
}  // namespace finegrad
