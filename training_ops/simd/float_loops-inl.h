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
  for (size_t i = 1; i < kCount; ++i) sum = hn::MulAdd(sum, x, Splat(highest_first[i]));
  return sum;
}

// The Taylor series near 0, and formula 7.1.26 of Abramowitz and Stegun elsewhere.
HWY_INLINE F Erf(F x) {
  constexpr std::array kSeries = {-1.F / 1320, 1.F / 216, -1.F / 42, 1.F / 10, -1.F / 3, 1.F};
  constexpr std::array kTail = {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F,
                                0.254829592F};
  const F square = hn::Mul(x, x);
  const F near =
      hn::Mul(hn::Mul(x, Like(x, 2 * std::numbers::inv_sqrtpi)), Polynomial(square, kSeries));
  const F t = hn::Div(Splat(1.F), hn::MulAdd(hn::Abs(x), Splat(0.3275911F), Splat(1.F)));
  const F decay = hn::Exp(Tag<float>(), hn::Neg(hn::Min(square, Splat(25.F))));
  const F far = hn::NegMulAdd(hn::Mul(t, Polynomial(t, kTail)), decay, Splat(1.F));
  return hn::IfThenElse(hn::Lt(square, Splat(0.25F)), near, hn::CopySign(far, x));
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
