#include "core/tensor/region.h"

#include <bitset>
#include <random>

#include "test/fixture.h"

namespace ortt {
namespace {

using Bits = std::bitset<60>;

Region RegionOf(const Bits& bits) {
  return Region::Where(bits.size(), [&](int64_t position) { return bits[position]; });
}

TEST(Region, AgreesWithSetsOfBits) {
  std::mt19937_64 chance(1);  // NOLINT(*-msc32-c,*-msc51-cpp,*-random-generator-seed)
  const auto sparse = [&] {
    const uint64_t half = chance();
    return Bits(half & chance());
  };
  for (int round = 0; round < 300; ++round) {
    const Bits a = ~sparse(), b = sparse();
    EXPECT_EQ(RegionOf(a) | RegionOf(b), RegionOf(a | b));
    EXPECT_EQ(RegionOf(a) & RegionOf(b), RegionOf(a & b));
    EXPECT_EQ(RegionOf(a) - RegionOf(b), RegionOf(a & ~b));
    EXPECT_EQ(RegionOf(a).count(), a.count());
    const auto block = [](const Bits& bits, int64_t start) { return (bits >> start) & Bits(7); };
    EXPECT_EQ(RegionOf(b).BlocksTouched(20, 3),
              Region::Where(20, [&](int64_t index) { return block(b, 3 * index).any(); }));
    EXPECT_EQ(RegionOf(a).BlocksInside(12, 3, 5),
              Region::Where(12, [&](int64_t index) { return block(a, 5 * index) == 7; }));
  }
}

TEST(Region, JoinsIntervalsAndCountsThroughThem) {
  const Region region({{7, 9}, {0, 2}, {1, 3}, {3, 4}, {5, 5}});
  EXPECT_EQ(region, Region(0, 4) | Region(7, 9));
  EXPECT_EQ(region[3], 3);
  EXPECT_EQ(region[4], 7);
  EXPECT_EQ(region[6], 9);
  EXPECT_TRUE(region.Covers(1, 4));
  EXPECT_FALSE(region.Covers(3, 8));
}

TEST(Region, FootprintHasEveryByteOfItsElements) {
  for (const Dims& strides :
       std::vector<Dims>{{20, 5, 1}, {1, 3, 12}, {900, 0, 100}, {-400, 80, 2}}) {
    const Layout layout = {DType::kFloat32, {3, 4, 5}, strides};
    for (int64_t begin = 0; begin < 60; begin += 7) {
      const int64_t end = std::min<int64_t>(begin + 23, 60);
      const Region bytes = Footprint(layout, Region(begin, end));
      for (int64_t element = begin; element < end; ++element) {
        const int64_t first = 4 * OffsetOf(element, layout.shape, strides);
        EXPECT_TRUE(bytes.Covers(first, first + 4));
      }
    }
  }
  EXPECT_EQ(Footprint(Layout::RowMajor(DType::kFloat32, {3, 4}), Region(4, 8)), Region(16, 32));
}

}  // namespace
}  // namespace ortt
