#include "training_ops/simd/tiles.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "training_ops/simd/tiles.cc"
#include <hwy/foreach_target.h>

#include "training_ops/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortt::cpu::HWY_NAMESPACE {
namespace {

using F = Vec<float>;

// Where Highway's function is accurate for every lane it is used, and otherwise the C library's.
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
F Erf(F x) {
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

F Log(F x) { return Within<logf>(x, FLT_MIN, FLT_MAX, hn::Log(Tag<float>(), x)); }
F Sin(F x) { return Within<sinf>(x, -39000, 39000, hn::Sin(Tag<float>(), x)); }
F Cos(F x) { return Within<cosf>(x, -39000, 39000, hn::Cos(Tag<float>(), x)); }
F Neg(F x) { return hn::Neg(x); }
F Abs(F x) { return hn::Abs(x); }
F Sqrt(F x) { return hn::Sqrt(x); }
F Reciprocal(F x) { return hn::Div(Splat(1.F), x); }
F Add(F a, F b) { return hn::Add(a, b); }
F Sub(F a, F b) { return hn::Sub(a, b); }
F Mul(F a, F b) { return hn::Mul(a, b); }
F Div(F a, F b) { return hn::Div(a, b); }
F Larger(F a, F b) { return hn::IfThenElse(hn::Or(hn::Ge(a, b), hn::IsNaN(a)), a, b); }
F Smaller(F a, F b) { return hn::IfThenElse(hn::Or(hn::Le(a, b), hn::IsNaN(a)), a, b); }

using Mask = hn::Mask<Tag<float>>;
Mask Equal(F a, F b) { return hn::Eq(a, b); }
Mask Less(F a, F b) { return hn::Lt(a, b); }
Mask LessOrEqual(F a, F b) { return hn::Le(a, b); }

const float* Floats(const void* tile) { return static_cast<const float*>(tile); }

template <F (*kFunction)(F)>
HWY_FLATTEN void Unary(const void* a, const void*, const void*, void* out, int64_t count) {
  ForEachVector<float>(count, [=](auto at) HWY_ATTR {
    at.Store(kFunction(at.Load(Floats(a))), static_cast<float*>(out));
  });
}

template <F (*kFunction)(F, F)>
HWY_FLATTEN void Binary(const void* a, const void* b, const void*, void* out, int64_t count) {
  ForEachVector<float>(count, [=](auto at) HWY_ATTR {
    at.Store(kFunction(at.Load(Floats(a)), at.Load(Floats(b))), static_cast<float*>(out));
  });
}

template <Mask (*kFunction)(F, F)>
HWY_FLATTEN void Compare(const void* a, const void* b, const void*, void* out, int64_t count) {
  ForEachVector<float>(count, [=](auto at) HWY_ATTR {
    at.StoreMask(kFunction(at.Load(Floats(a)), at.Load(Floats(b))), static_cast<bool*>(out));
  });
}

void Where(const void* a, const void* b, const void* c, void* out, int64_t count) {
  ForEachVector<float>(count, [=](auto at) HWY_ATTR {
    const Mask condition = at.LoadMask(static_cast<const bool*>(a));
    at.Store(hn::IfThenElse(condition, at.Load(Floats(b)), at.Load(Floats(c))),
             static_cast<float*>(out));
  });
}

template <F (*kFunction)(F, F, F)>
HWY_FLATTEN void Ternary(const void* a, const void* b, const void* c, void* out, int64_t count) {
  ForEachVector<float>(count, [=](auto at) HWY_ATTR {
    at.Store(kFunction(at.Load(Floats(a)), at.Load(Floats(b)), at.Load(Floats(c))),
             static_cast<float*>(out));
  });
}

// The product is rounded first, as in eager, so that a * b - a * b is still exactly 0.
F MulAdd(F a, F b, F c) { return Add(Mul(a, b), c); }
F MulMul(F a, F b, F c) { return Mul(Mul(a, b), c); }
F SubMul(F a, F b, F c) { return Mul(Sub(a, b), c); }
F AddMul(F a, F b, F c) { return Mul(Add(a, b), c); }
F AddAdd(F a, F b, F c) { return Add(Add(a, b), c); }
F MaxMin(F a, F b, F c) { return Smaller(Larger(a, b), c); }
F KeepIfLess(F a, F b, F c) { return hn::IfThenElseZero(Less(a, b), c); }
F DropIfLessOrEqual(F a, F b, F c) { return hn::IfThenZeroElse(LessOrEqual(a, b), c); }

template <typename Half>
void Widen(const void* a, const void*, const void*, void* out, int64_t count) {
  ForEachVector<float>(count, [=](auto at) HWY_ATTR {
    const auto bits = at.Load(static_cast<const uint16_t*>(a));
    at.Store(hn::PromoteTo(Tag<float>(), hn::BitCast(hn::Rebind<Half, Tag<float>>(), bits)),
             static_cast<float*>(out));
  });
}

// Rounds to the nearest, with ties to even. A NaN stays one.
void ToBFloat16(const void* a, const void*, const void*, void* out, int64_t count) {
  const hn::RebindToUnsigned<Tag<float>> wide;
  ForEachVector<float>(count, [=](auto at) HWY_ATTR {
    const F x = at.Load(Floats(a));
    const auto bits = hn::BitCast(wide, x);
    const auto bias =
        hn::Add(hn::And(hn::ShiftRight<16>(bits), hn::Set(wide, 1)), hn::Set(wide, 0x7FFF));
    const auto rounded = hn::IfThenElse(hn::RebindMask(wide, hn::IsNaN(x)), hn::Set(wide, 0x7FC0),
                                        hn::ShiftRight<16>(hn::Add(bits, bias)));
    at.Store(hn::TruncateTo(hn::Rebind<uint16_t, Tag<float>>(), rounded),
             static_cast<uint16_t*>(out));
  });
}

void FromBool(const void* a, const void*, const void*, void* out, int64_t count) {
  ForEachVector<float>(count, [=](auto at) HWY_ATTR {
    at.Store(hn::IfThenElseZero(at.LoadMask(static_cast<const bool*>(a)), Splat(1.F)),
             static_cast<float*>(out));
  });
}

template <typename T>
void Copy(const void* from, Extent from_strides, void* to, Extent to_strides, Extent size) {
  for (int64_t row = 0; row < size.rows; ++row) {
    const T* source = static_cast<const T*>(from) + row * from_strides.rows;
    T* target = static_cast<T*>(to) + row * to_strides.rows;
    if (to_strides.columns == 1 && from_strides.columns == 1) {
      ForEachVector<T>(size.columns, [=](auto at) HWY_ATTR { at.Store(at.Load(source), target); });
    } else if (to_strides.columns == 1 && from_strides.columns == 0) {
      const Vec<T> value = Splat(*source);
      ForEachVector<T>(size.columns, [=](auto at) HWY_ATTR { at.Store(value, target); });
    } else {
      for (int64_t column = 0; column < size.columns; ++column) {
        target[column * to_strides.columns] = source[column * from_strides.columns];
      }
    }
  }
}

template <typename T>
T Total(const T* values, int64_t count) {
  // Two chains of additions hide each other's latency.
  Vec<T> even = Splat<T>(0);
  Vec<T> odd = even;
  ForEachVector<T>(
      count, [&](auto at) HWY_ATTR { even = hn::Add(std::exchange(odd, even), at.Load(values)); });
  return hn::ReduceSum(Tag<T>(), hn::Add(even, odd));
}

template <typename T>
void AddRows(const T* values, Extent size, int64_t pitch, T* sums) {
  ForEachVector<T>(size.columns, [=](auto at) HWY_ATTR {
    Vec<T> even = at.Load(values);
    Vec<T> odd = Splat<T>(0);
    for (int64_t row = 1; row < size.rows; ++row)
      even = hn::Add(std::exchange(odd, even), at.Load(values + row * pitch));
    at.Store(hn::Add(even, odd), sums);
  });
}

template <typename T>
void Sum(const void* tile, Extent size, double* totals, Extent strides) {
  const T* values = static_cast<const T*>(tile);
  if (strides.columns == 0) {
    for (int64_t row = 0; row < size.rows; ++row) {
      totals[row * strides.rows] += Total(values + row * size.columns, size.columns);
    }
    return;
  }
  const int64_t folded = strides.rows == 0 ? size.rows : 1;
  for (int64_t row = 0; row < size.rows; row += folded) {
    const T* first = values + row * size.columns;
    double* target = totals + row * strides.rows;
    // The rows are added in whole vectors first, and only their sum is widened.
    constexpr int64_t kStrip = 256;
    alignas(64) std::array<T, kStrip> strip;  // NOLINT(*-member-init)
    for (int64_t column = 0; column < size.columns; column += kStrip) {
      const int64_t count = std::min(kStrip, size.columns - column);
      const T* sums = folded > 1 ? strip.data() : first + column;
      if (folded > 1) AddRows(first + column, {folded, count}, size.columns, strip.data());
      ForEachVector<double>(count, [=](auto at) HWY_ATTR {
        if constexpr (std::is_same_v<T, double>) {
          at.Store(hn::Add(at.Load(target + column), at.Load(sums)), target + column);
        } else {
          at.Store(hn::Add(at.Load(target + column), hn::PromoteTo(Tag<double>(), at.Load(sums))),
                   target + column);
        }
      });
    }
  }
}

}  // namespace

TileLoop FloatLoop(std::string_view op) {
  static constexpr auto kLoops = std::to_array<std::pair<std::string_view, TileLoop>>({
      {"Add", Binary<Add>},
      {"Sub", Binary<Sub>},
      {"Mul", Binary<Mul>},
      {"Div", Binary<Div>},
      {"Max", Binary<Larger>},
      {"Min", Binary<Smaller>},
      {"Neg", Unary<Neg>},
      {"Abs", Unary<Abs>},
      {"Sqrt", Unary<Sqrt>},
      {"Reciprocal", Unary<Reciprocal>},
      {"Exp", Unary<Exp<F>>},
      {"Log", Unary<Log>},
      {"Tanh", Unary<Tanh<F>>},
      {"Sigmoid", Unary<Sigmoid<F>>},
      {"Sin", Unary<Sin>},
      {"Cos", Unary<Cos>},
      {"Erf", Unary<Erf>},
      {"Equal", Compare<Equal>},
      {"Less", Compare<Less>},
      {"LessOrEqual", Compare<LessOrEqual>},
      {"Where", Where},
      {"Cast from bool", FromBool},
      {"Cast from bfloat16", Widen<hwy::bfloat16_t>},
      {"Cast to bfloat16", ToBFloat16},
      {"MulAdd", Ternary<MulAdd>},
      {"MulMul", Ternary<MulMul>},
      {"SubMul", Ternary<SubMul>},
      {"AddMul", Ternary<AddMul>},
      {"AddAdd", Ternary<AddAdd>},
      {"MaxMin", Ternary<MaxMin>},
      {"KeepIfLess", Ternary<KeepIfLess>},
      {"DropIfLessOrEqual", Ternary<DropIfLessOrEqual>},
  });
  for (const auto& [name, loop] : kLoops) {
    if (name == op) return loop;
  }
  return nullptr;
}

TileCopy CopyLoop(DType dtype) {
  return VisitWidth(dtype, []<typename T>(T) -> TileCopy { return Copy<T>; });
}

TileSum SumLoop(DType dtype) { return dtype == DType::kFloat32 ? Sum<float> : Sum<double>; }

}  // namespace ortt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortt::cpu {

HWY_EXPORT(FloatLoop);
HWY_EXPORT(CopyLoop);
HWY_EXPORT(SumLoop);

TileLoop FindFloatLoop(std::string_view op) { return HWY_DYNAMIC_DISPATCH(FloatLoop)(op); }
TileCopy FindTileCopy(DType dtype) { return HWY_DYNAMIC_DISPATCH(CopyLoop)(dtype); }
TileSum FindTileSum(DType dtype) { return HWY_DYNAMIC_DISPATCH(SumLoop)(dtype); }

}  // namespace ortt::cpu
#endif
