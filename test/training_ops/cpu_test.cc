#include "test/fixture.h"
#include "training_ops/passes/fuse_elementwise.h"
#include "training_ops/simd/random.h"

namespace ortt {
namespace {

using testing::ElementsAre;

using Cpu = GraphTest;

// The expected words are Random123's known answer for Philox4x32-10 with all zeros.
TEST_F(Cpu, RandomNumbersArePhilox) {
  std::vector<float> buffer(4 * cpu::kRandomBlock);
  const float* numbers = cpu::DrawUniform({0, 0}, 0, cpu::kRandomBlock, buffer.data());
  int index = 0;
  for (const uint32_t word : {0x6627e8d5U, 0xe169c58dU, 0xbc57ac4cU, 0x9b00dbd8U}) {
    EXPECT_EQ(numbers[std::exchange(index, index + 16)], static_cast<float>(word >> 8) * 0x1p-24F);
  }
}

TEST_F(Cpu, RandomNumbersDependOnlyOnTheirPosition) {
  std::vector<float> whole(512);
  std::vector<float> part(512);
  const float* all = cpu::DrawUniform({5, 2}, 0, 300, whole.data());
  EXPECT_TRUE(std::equal(all + 77, all + 300, cpu::DrawUniform({5, 2}, 77, 223, part.data())));
}

TEST_F(Cpu, BiasJoinsItsProductUnlessTheProductIsReadElsewhere) {
  const Value x = Input("x");
  const Value product = MatMul(x, x);
  const Value biased = product + Input("bias");
  Return({biased});
  EXPECT_THAT(Operators(Optimized({Floats({2, 2}), Floats({2})})),
              ElementsAre("internal::FusedMatMul"));
  EXPECT_EQ(Optimized({Floats({2, 2}), Floats({2, 1})}).nodes.size(), 2);
  Return({biased, product});
  EXPECT_THAT(Operators(Optimized({Floats({2, 2}), Floats({2})})),
              ElementsAre("MatMul", kFusedElementwise));
}

TEST_F(Cpu, SlicesMergeOnlyIfTheyAreApart) {
  const Value part = Input("part");
  const auto placed = [&](int64_t start) {
    const Value zeros = Expand(ScalarLike(part, 0), builder_.Integers({4}));
    return Op("ortt::SliceScatter",
              {zeros, part, builder_.Integers({start}), builder_.Integers({start + 2})});
  };
  const Tensors inputs = {Floats({2}, {1, 2})};
  Return({placed(0) + placed(2)});
  EXPECT_THAT(Operators(Optimized(inputs)), testing::Each("ortt::SliceScatter"));
  EXPECT_THAT(Elements(Compile(graph_).Run(inputs, {})[0]), ElementsAre(1, 2, 1, 2));
  Return({placed(0) + placed(1)});
  EXPECT_THAT(Elements(Compile(graph_).Run(inputs, {})[0]), ElementsAre(1, 3, 2, 0));
}

TEST_F(Cpu, IntegerDivisionNeverTraps) {
  const Value a = Input("a", DType::kInt64);
  Return({a / Input("b", DType::kInt64)});
  const Program program = Compile(graph_);
  EXPECT_THAT(program.Run({Tensor::Integer(INT64_MIN), Tensor::Integer(-1)}, {})[0].ToIntegers(),
              ElementsAre(INT64_MIN));
  ExpectError(
      [&] {
        program.Run({Tensor::Integer(1), Tensor::Integer(0)}, {});
      },
      "division by zero");
}

TEST_F(Cpu, LongSumKeepsItsPrecision) {
  Return({SumToShape(Input("x") * 0.1, Dims{})});
  constexpr int kCount = 1 << 25;  // A running float32 sum of this many stalls at 2^21.
  const Tensor total = Compile(graph_).Run({Floats({kCount})}, {.threads = 2})[0];
  EXPECT_NEAR(total.ToScalar() / kCount, 0.1, 1e-7);
}

}  // namespace
}  // namespace ortt
