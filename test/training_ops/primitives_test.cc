#include "training_ops/definitions/primitives.h"

#include <cmath>

#include "test/fixture.h"

namespace ortt {
namespace {

TEST(Primitives, EachVectorLoopAgreesWithItsScalarLoop) {
  // There are 121 pairs of these, which leaves a partial vector at every width.
  const std::vector<float> numbers = {0, -0.F, 0.3, -1, 1, 7.5, -20, 1e5, INFINITY, -INFINITY, NAN};
  std::vector<float> a, b;
  for (const float first : numbers) {
    a.insert(a.end(), numbers.size(), first);
    b.insert(b.end(), numbers.begin(), numbers.end());
  }
  const auto run = [&](cpu::TileLoop loop, bool returns_bool) {
    std::vector<float> floats(a.size());
    std::vector<uint8_t> bools(a.size());
    loop(a.data(), b.data(), nullptr,
         returns_bool ? static_cast<void*>(bools.data()) : floats.data(), std::ssize(a));
    return returns_bool ? std::vector<float>(bools.begin(), bools.end()) : floats;
  };
  int compared = 0;
  for (const Primitive& row : Primitives()) {
    if (!row.vector) continue;
    const auto actual = run(row.vector, row.scalar.returns_bool);
    const auto expected = run(row.scalar.find(DType::kFloat32), row.scalar.returns_bool);
    for (size_t i = 0; i < a.size(); ++i) {
      const float tolerance = std::isfinite(expected[i]) ? 1e-6F * std::abs(expected[i]) : 0;
      EXPECT_THAT(actual[i], testing::NanSensitiveFloatNear(expected[i], tolerance))
          << row.name << " of " << a[i] << " and " << b[i];
    }
    ++compared;
  }
  EXPECT_GT(compared, 0);
}

TEST(Primitives, AttributesChooseAVariant) {
  EXPECT_FALSE(FindPrimitive("Mod", {})->is_variant_for);
  EXPECT_TRUE(FindPrimitive("Mod", {{"fmod", 1}})->is_variant_for);
  EXPECT_EQ(FindPrimitive("MatMul", {}), nullptr);
  ExpectError([] { FindPrimitive("BitShift", {{"direction", "UP"}}); }, "LEFT or RIGHT");
}

}  // namespace
}  // namespace ortt
