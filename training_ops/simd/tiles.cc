#include "training_ops/simd/tiles.h"

#include <algorithm>
#include <array>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "training_ops/simd/tiles.cc"
#include <hwy/foreach_target.h>

#include "training_ops/simd/float_loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortt::cpu::HWY_NAMESPACE {
namespace {

void Where(const void* a, const void* b, const void* c, void* out, int64_t count) {
  ForEachVector<float>(count, [=](auto at) HWY_ATTR {
    const auto condition = at.LoadMask(static_cast<const bool*>(a));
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
F MulAdd(F a, F b, F c) { return hn::Add(hn::Mul(a, b), c); }
F MulMul(F a, F b, F c) { return hn::Mul(hn::Mul(a, b), c); }
F SubMul(F a, F b, F c) { return hn::Mul(hn::Sub(a, b), c); }
F AddMul(F a, F b, F c) { return hn::Mul(hn::Add(a, b), c); }
F AddAdd(F a, F b, F c) { return hn::Add(hn::Add(a, b), c); }
F MaxMin(F a, F b, F c) { return Smaller(Larger(a, b), c); }
F KeepIfLess(F a, F b, F c) { return hn::IfThenElseZero(hn::Lt(a, b), c); }
F DropIfLessOrEqual(F a, F b, F c) { return hn::IfThenZeroElse(hn::Le(a, b), c); }

void FromBFloat16(const void* a, const void*, const void*, void* out, int64_t count) {
  ForEachVector<float>(count, [=](auto at) HWY_ATTR {
    const hn::Rebind<hwy::bfloat16_t, Tag<float>> narrow;
    const auto bits = at.Load(static_cast<const uint16_t*>(a));
    at.Store(hn::PromoteTo(Tag<float>(), hn::BitCast(narrow, bits)), static_cast<float*>(out));
  });
}

// Rounds to the nearest, with ties to even. A NaN stays a NaN.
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
  // Two independent accumulators hide the latency of an addition.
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

TileLoop MergedLoop(std::string_view op) {
  static constexpr auto kLoops = std::to_array<std::pair<std::string_view, TileLoop>>({
      {"internal::MulAdd", Ternary<MulAdd>},
      {"internal::MulMul", Ternary<MulMul>},
      {"internal::SubMul", Ternary<SubMul>},
      {"internal::AddMul", Ternary<AddMul>},
      {"internal::AddAdd", Ternary<AddAdd>},
      {"internal::MaxMin", Ternary<MaxMin>},
      {"internal::KeepIfLess", Ternary<KeepIfLess>},
      {"internal::DropIfLessOrEqual", Ternary<DropIfLessOrEqual>},
  });
  for (const auto& [name, loop] : kLoops) {
    if (name == op) return loop;
  }
  return nullptr;
}

TileLoop CastLoop(DType from, DType to) {
  if (from == DType::kBool && to == DType::kFloat32) return FromBool;
  if (from == DType::kBFloat16 && to == DType::kFloat32) return FromBFloat16;
  if (from == DType::kFloat32 && to == DType::kBFloat16) return ToBFloat16;
  return nullptr;
}

TileLoop WhereLoop() { return Where; }

TileCopy CopyLoop(DType dtype) {
  return VisitWidth(dtype, []<typename T>(T) -> TileCopy { return Copy<T>; });
}

TileSum SumLoop(DType dtype) { return dtype == DType::kFloat32 ? Sum<float> : Sum<double>; }

}  // namespace ortt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortt::cpu {

HWY_EXPORT(MergedLoop);
HWY_EXPORT(CastLoop);
HWY_EXPORT(WhereLoop);
HWY_EXPORT(CopyLoop);
HWY_EXPORT(SumLoop);

TileLoop FindMergedLoop(std::string_view op) { return HWY_DYNAMIC_DISPATCH(MergedLoop)(op); }
TileLoop FindVectorCast(DType from, DType to) { return HWY_DYNAMIC_DISPATCH(CastLoop)(from, to); }
TileLoop FindFloatWhere() { return HWY_DYNAMIC_DISPATCH(WhereLoop)(); }
TileCopy FindTileCopy(DType dtype) { return HWY_DYNAMIC_DISPATCH(CopyLoop)(dtype); }
TileSum FindTileSum(DType dtype) { return HWY_DYNAMIC_DISPATCH(SumLoop)(dtype); }

}  // namespace ortt::cpu
#endif
