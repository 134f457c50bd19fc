// Functions on vectors of float32, and the loop that applies one to tiles. Highway includes this
// once for each instruction set, hence the toggling guard.
#if defined(ORTT_SIMD_FLOAT_LOOPS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTT_SIMD_FLOAT_LOOPS_INL_H_
#undef ORTT_SIMD_FLOAT_LOOPS_INL_H_
#else
#define ORTT_SIMD_FLOAT_LOOPS_INL_H_
#endif

#include <array>
#include <cfloat>
#include <cmath>
#include <numbers>

#include "training_ops/simd/tiles.h"
#include "training_ops/simd/vector-inl.h"

// Marks a lambda for VectorLoop. GCC would otherwise call a large one, such as Exp, for each
// vector.
#define ORTT_SIMD HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace ortt::cpu::HWY_NAMESPACE {

using F = Vec<float>;

// Returns `fast` if every lane of x is in the range where Highway's function is accurate. Otherwise
// calls the C library's function on each lane.
template <float (*kExact)(float)>
HWY_INLINE F Within(F x, float low, float high, F fast) {
  const Tag<float> tag;
  if (hn::AllTrue(tag, hn::And(hn::Ge(x, Splat(low)), hn::Le(x, Splat(high))))) return fast;
  std::array<float, hn::MaxLanes(tag)> lanes{};
  hn::StoreU(x, tag, lanes.data());
  for (float& lane : lanes) lane = kExact(lane);
  return hn::LoadU(tag, lanes.data());
}

template <size_t kCount>
HWY_INLINE F Polynomial(F x, const std::array<float, kCount>& highest_first) {
  F sum = Splat(highest_first[0]);
  HWY_UNROLL(8)
  for (size_t i = 1; i < kCount; ++i) sum = hn::MulAdd(sum, x, Splat(highest_first[i]));
  return sum;
}

// exp(x) for x <= 0, in fewer steps than the general function. A result below 2^-126 becomes 0.
HWY_INLINE F ExpOfNegative(F x) {
  constexpr std::array kSeries = {1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24,
                                  1.F / 6,    1.F / 2,   1.F,       1.F};
  // Adding this rounds to a whole number n, and leaves n + 127 in the lowest bits.
  const F rounder = Splat(0x1.8p23F + 127);
  const F biased = hn::MulAdd(x, Splat(std::numbers::log2e_v<float>), rounder);
  const F n = hn::Sub(biased, rounder);
  // r = x - n * log(2), with log(2) in two parts so that the first product is exact.
  constexpr float kHigh = 0x1.62p-1F, kLow = std::numbers::ln2 - kHigh;
  const F r = hn::NegMulAdd(n, Splat(kLow), hn::NegMulAdd(n, Splat(kHigh), x));
  const hn::RebindToSigned<Tag<float>> integers;
  const F power = hn::BitCast(Tag<float>(), hn::ShiftLeft<23>(hn::BitCast(integers, biased)));
  return hn::IfThenZeroElse(hn::Lt(x, Splat(-87.3F)), hn::Mul(Polynomial(r, kSeries), power));
}

// Minimax fits: of erf(x) / x in x^2 up to 1, and of log(1 - erf(x)) from there to 4, where erf
// rounds to 1. Each is off by less than 4e-8 of the result.
HWY_INLINE F Erf(F x) {
  constexpr std::array kNear = {-0.000563135196F, 0.00491753547F, -0.0267112982F,
                                0.112801798F,     -0.37612325F,   1.12837911F};
  constexpr std::array kFar = {-0.00115044287F, 0.0147782909F, -0.0886347219F,
                               -0.654488087F,   -1.11743915F,  -0.00267150206F};
  const F size = hn::Abs(x);
  const F near = hn::Mul(x, Polynomial(hn::Mul(x, x), kNear));
  const F far = hn::Sub(Splat(1.F), ExpOfNegative(Polynomial(hn::Min(size, Splat(4.F)), kFar)));
  return hn::IfThenElse(hn::Ge(size, Splat(1.F)), hn::CopySignToAbs(far, x), near);
}

HWY_INLINE F Log(F x) { return Within<logf>(x, FLT_MIN, FLT_MAX, hn::Log(Tag<float>(), x)); }
HWY_INLINE F Sin(F x) { return Within<sinf>(x, -39000, 39000, hn::Sin(Tag<float>(), x)); }
HWY_INLINE F Cos(F x) { return Within<cosf>(x, -39000, 39000, hn::Cos(Tag<float>(), x)); }

// A NaN in either operand gives NaN.
HWY_INLINE F Larger(F a, F b) { return hn::IfThenElse(hn::Or(hn::Ge(a, b), hn::IsNaN(a)), a, b); }
HWY_INLINE F Smaller(F a, F b) { return hn::IfThenElse(hn::Or(hn::Le(a, b), hn::IsNaN(a)), a, b); }

HWY_INLINE const float* Floats(const void* tile) { return static_cast<const float*>(tile); }

template <typename Function>
HWY_FLATTEN void ApplyToVectors(const void* a, const void* b, const void*, void* out,
                                int64_t count) {
  ForEachVector<float>(count, [=](auto at) HWY_ATTR {
    const Function function;
    if constexpr (requires(F x) { function(x); }) {
      at.Store(function(at.Load(Floats(a))), static_cast<float*>(out));
    } else if constexpr (hwy::IsSame<decltype(function(F(), F())), F>()) {
      at.Store(function(at.Load(Floats(a)), at.Load(Floats(b))), static_cast<float*>(out));
    } else {
      at.StoreMask(function(at.Load(Floats(a)), at.Load(Floats(b))), static_cast<bool*>(out));
    }
  });
}

// The loop for a stateless lambda on one or two vectors. A comparison returns a mask, which is
// stored as bools.
template <typename Function>
constexpr TileLoop VectorLoop(Function) {
  return ApplyToVectors<Function>;
}

}  // namespace ortt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
