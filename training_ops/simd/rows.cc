#include "training_ops/simd/rows.h"

#include <limits>
#include <numbers>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "training_ops/simd/rows.cc"
#include <hwy/foreach_target.h>

#include "training_ops/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortt::cpu::HWY_NAMESPACE {
namespace {

template <typename T>
constexpr T kLowest = -std::numeric_limits<T>::infinity();

template <typename T>
T Max(const T* x, int64_t count) {
  const Vec<T> lowest = Splat(kLowest<T>);
  Vec<T> even = lowest;
  Vec<T> odd = lowest;
  ForEachVector<T>(count, [&](auto at) HWY_ATTR {
    even = hn::Max(std::exchange(odd, even), at.Or(at.Load(x), lowest));
  });
  return hn::ReduceMax(Tag<T>(), hn::Max(even, odd));
}

template <typename T>
T Dot(const T* a, const T* b, int64_t count) {
  Vec<T> sum = Splat<T>(0);
  ForEachVector<T>(count, [&](auto at) HWY_ATTR { sum = hn::MulAdd(at.Load(a), at.Load(b), sum); });
  return hn::ReduceSum(Tag<T>(), sum);
}

template <typename T>
bool IsZero(const T* x, int64_t count) {
  bool is_zero = true;
  ForEachVector<T>(count, [&](auto at) HWY_ATTR {
    is_zero = is_zero && hn::AllTrue(Tag<T>(), hn::Eq(at.Load(x), Splat<T>(0)));
  });
  return is_zero;
}

// exp(x) for x <= 0, in fewer steps than the general function. A result below 2^-126 becomes 0.
template <typename T>
HWY_INLINE Vec<T> ExpOfNegative(Vec<T> x) {
  if constexpr (std::is_same_v<T, double>) {
    return Exp(x);
  } else {
    // Adding this rounds to a whole number n, and leaves n + 127 in the lowest bits.
    const Vec<T> rounder = Splat(0x1.8p23F + 127);
    const Vec<T> biased = hn::MulAdd(x, Splat(std::numbers::log2e_v<float>), rounder);
    const Vec<T> n = hn::Sub(biased, rounder);
    // r = x - n * log(2), with log(2) in two parts so that the first product is exact.
    constexpr float kHigh = 0x1.62p-1F, kLow = std::numbers::ln2 - kHigh;
    const Vec<T> r = hn::NegMulAdd(n, Splat(kLow), hn::NegMulAdd(n, Splat(kHigh), x));
    Vec<T> series = Splat(1.F / 5040);
    HWY_UNROLL(7)
    for (const float term : {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1.F, 1.F})
      series = hn::MulAdd(series, r, Splat(term));
    const hn::RebindToSigned<Tag<T>> integers;
    const Vec<T> power = hn::BitCast(Tag<T>(), hn::ShiftLeft<23>(hn::BitCast(integers, biased)));
    return hn::IfThenZeroElse(hn::Lt(x, Splat(-87.3F)), hn::Mul(series, power));
  }
}

template <typename T, Vec<T> (*kExp)(Vec<T>)>
HWY_FLATTEN T Exponentiate(const T* x, int64_t count, T shift, T scale, T* y) {
  const Vec<T> zero = Splat<T>(0);
  Vec<T> sum = zero;
  ForEachVector<T>(count, [&](auto at) HWY_ATTR {
    const Vec<T> power = kExp(hn::Sub(at.Load(x), Splat(shift)));
    sum = hn::Add(sum, at.Or(power, zero));
    if (y) at.Store(hn::Mul(power, Splat(scale)), y);
  });
  return hn::ReduceSum(Tag<T>(), sum);
}

template <typename T>
void Affine(const T* x, int64_t count, T shift, T scale, T offset, T* y) {
  ForEachVector<T>(count, [=](auto at) HWY_ATTR {
    at.Store(hn::MulAdd(hn::Sub(at.Load(x), Splat(shift)), Splat(scale), Splat(offset)), y);
  });
}

template <typename T>
void Drop(const T* x, const float* uniform, int64_t count, double ratio, T* y) {
  const Vec<T> threshold = Splat<T>(static_cast<float>(ratio));
  const Vec<T> scale = Splat(static_cast<T>(ratio < 1 ? 1 / (1 - ratio) : 0));
  ForEachVector<T>(count, [=](auto at) HWY_ATTR {
    Vec<T> draw;
    if constexpr (std::is_same_v<T, float>) {
      draw = at.Load(uniform);
    } else {
      draw = hn::PromoteTo(Tag<T>(), at.Load(uniform));
    }
    at.Store(hn::Mul(at.Load(x), hn::IfThenElseZero(hn::Ge(draw, threshold), scale)), y);
  });
}

template <typename T>
void Hide(T* x, const bool* keep, int64_t count) {
  ForEachVector<T>(count, [=](auto at) HWY_ATTR {
    at.Store(hn::IfThenElse(at.LoadMask(keep), at.Load(x), Splat(kLowest<T>)), x);
  });
}

template <typename T>
void Add(T* x, const T* bias, int64_t count) {
  ForEachVector<T>(count,
                   [=](auto at) HWY_ATTR { at.Store(hn::Add(at.Load(x), at.Load(bias)), x); });
}

template <typename T>
void SoftmaxGradient(const T* p, const T* kept, T total, int64_t count, T* d) {
  ForEachVector<T>(count, [=](auto at) HWY_ATTR {
    at.Store(hn::NegMulAdd(at.Load(p), Splat(total), hn::Mul(at.Load(kept), at.Load(d))), d);
  });
}

}  // namespace

template <typename T>
RowLoops<T> MakeRowLoops() {
  return {Max<T>,
          Dot<T>,
          IsZero<T>,
          Exponentiate<T, Exp>,
          Exponentiate<T, ExpOfNegative<T>>,
          Affine<T>,
          Drop<T>,
          Hide<T>,
          Add<T>,
          SoftmaxGradient<T>};
}

}  // namespace ortt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortt::cpu {

template <typename T>
RowLoops<T> RowLoops<T>::Find() {
  HWY_EXPORT_T(Table, MakeRowLoops<T>);
  return HWY_DYNAMIC_DISPATCH_T(Table)();
}

template struct RowLoops<float>;
template struct RowLoops<double>;

}  // namespace ortt::cpu
#endif
