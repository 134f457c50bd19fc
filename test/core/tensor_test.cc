#include "core/base/lru_cache.h"
#include "core/tensor/free_list.h"
#include "test/fixture.h"

namespace ortt {
namespace {

using testing::ElementsAre;

TEST(Dims, RefusesShapesThatCannotExist) {
  ExpectError([] { Product(Dims{1LL << 40, 1LL << 40, 0}); }, "too large");
  ExpectError([] { Product(Dims{2, -1}); }, "negative");
  ExpectError([] { BroadcastShapes(Dims{2, 3}, Dims{2}); }, "[2, 3] and [2] do not broadcast");
  ExpectError([] { InversePermutation(Dims{0, 0}); }, "not a permutation");
}

TEST(Layout, ReshapesByStridesWhereItCan) {
  const Layout image = Layout::Dense(DType::kFloat32, {2, 6, 4, 5}, ChannelsLast(4));
  EXPECT_THAT(image.Reshaped({2, 3, 2, 20}).value().strides, ElementsAre(120, 2, 1, 6));
  EXPECT_FALSE(image.Reshaped({2, 120}));
  EXPECT_FALSE(image.Reshaped({2, 4, 6, 5}));
  const Layout repeated = {DType::kFloat32, {4, 6}, {0, 0}};
  EXPECT_THAT(repeated.Reshaped({3, 8}).value().strides, ElementsAre(0, 0));
}

TEST(Layout, IgnoresTheStridesOfUnitAxes) {
  const Layout layout = {DType::kFloat32, {3, 1, 2}, {1, 99, 3}};
  EXPECT_THAT(layout.Order(), ElementsAre(2, 1, 0));
  EXPECT_TRUE(layout.IsDense(layout.Order()));
  EXPECT_FALSE(layout.IsRowMajor());
}

TEST(FreeList, TakesTheSmallestFitAndJoinsNeighbours) {
  FreeList free;
  free.Give(0, 10);
  free.Give(20, 4);
  EXPECT_EQ(free.Take(3), 20);
  EXPECT_EQ(free.Take(11), std::nullopt);
  free.Give(10, 13);
  EXPECT_EQ(free.Take(24), 0);
}

TEST(CachingAllocator, ReusesMemoryAcrossSizesAndKeepsLiveBlocksWhenTrimmed) {
  std::shared_ptr<Allocator> allocator = MakeCachingAllocator();
  const void* start = nullptr;
  {
    const auto first = allocator->Allocate(100'000);
    const auto second = allocator->Allocate(100'000);
    start = first.get();
  }
  const std::shared_ptr<void> block = allocator->Allocate(150'001);
  EXPECT_EQ(block.get(), start);
  static_cast<char*>(block.get())[150'000] = 7;
  allocator->Trim();
  EXPECT_THROW(allocator->Allocate(int64_t{1} << 55), std::bad_alloc);
  allocator.reset();
  EXPECT_EQ(static_cast<char*>(block.get())[150'000], 7);
}

TEST(LruCache, ForgetsTheLeastRecentlyUsed) {
  LruCache<int, int> cache(2);
  std::vector<int> made;
  for (const int key : {1, 2, 1, 3, 1, 2}) {
    cache.GetOrMake(key, [&] { return std::make_shared<int>(made.emplace_back(key)); });
  }
  EXPECT_THAT(made, ElementsAre(1, 2, 3, 2));
}

}  // namespace
}  // namespace ortt
