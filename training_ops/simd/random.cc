#include "training_ops/simd/random.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "training_ops/simd/random.cc"
#include <hwy/foreach_target.h>

#include "training_ops/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortt::cpu::HWY_NAMESPACE {

void DrawBlocks(RandomStream stream, int64_t first_block, int64_t end_block, float* out) {
  constexpr int64_t kCounters = kRandomBlock / 4;
  const hn::CappedTag<uint32_t, kCounters> tag;
  const hn::RebindToFloat<decltype(tag)> floats;
  const hn::RebindToSigned<decltype(tag)> integers;
  const auto low = [](int64_t x) { return static_cast<uint32_t>(x); };
  const auto high = [](int64_t x) { return static_cast<uint32_t>(static_cast<uint64_t>(x) >> 32); };
  const auto multiplier0 = hn::Set(tag, 0xD2511F53U);
  const auto multiplier1 = hn::Set(tag, 0xCD9E8D57U);
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));

  for (int64_t counter = first_block * kCounters; counter < end_block * kCounters;
       counter += lanes) {
    auto x0 = hn::Iota(tag, low(counter));
    auto x1 = hn::Set(tag, high(counter));
    auto x2 = hn::Set(tag, low(stream.stream));
    auto x3 = hn::Set(tag, high(stream.stream));
    HWY_UNROLL(10)
    for (uint32_t round = 0; round < 10; ++round) {
      const auto key0 = hn::Set(tag, low(stream.seed) + round * 0x9E3779B9U);
      const auto key1 = hn::Set(tag, high(stream.seed) + round * 0xBB67AE85U);
      const auto next0 = hn::Xor3(hn::MulHigh(x2, multiplier1), x1, key0);
      const auto next2 = hn::Xor3(hn::MulHigh(x0, multiplier0), x3, key1);
      x1 = hn::Mul(x2, multiplier1);
      x3 = hn::Mul(x0, multiplier0);
      x0 = next0;
      x2 = next2;
    }
    float* target = out + (counter / kCounters - first_block) * kRandomBlock + counter % kCounters;
    for (const auto& word : {x0, x1, x2, x3}) {
      const auto top = hn::ConvertTo(floats, hn::BitCast(integers, hn::ShiftRight<8>(word)));
      hn::StoreU(hn::Mul(top, hn::Set(floats, 0x1p-24F)), floats, target);
      target += kCounters;
    }
  }
}

}  // namespace ortt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortt::cpu {

HWY_EXPORT(DrawBlocks);

const float* DrawUniform(RandomStream stream, int64_t first, int64_t count, float* buffer) {
  const int64_t end_block = (first + count + kRandomBlock - 1) / kRandomBlock;
  HWY_DYNAMIC_DISPATCH(DrawBlocks)(stream, first / kRandomBlock, end_block, buffer);
  return buffer + first % kRandomBlock;
}

}  // namespace ortt::cpu
#endif
