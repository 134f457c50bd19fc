#include "training_ops/cpu/simd/gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "training_ops/cpu/simd/gemm.cc"
#include <hwy/foreach_target.h>

#include "training_ops/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortt::cpu::HWY_NAMESPACE {
namespace {

// A block's sums, one row of b and one element of a must fit in the registers together.
constexpr int kWidest = HWY_REGISTERS >= 32 ? 4 : 2;

template <int kRows, int kVectors, typename T, typename Position>
HWY_INLINE void Block(int64_t depth, Strided<const T> a, Strided<const T> b, Strided<T> c,
                      bool accumulate, Position at) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(Tag<T>()));
  Vec<T> sums[kRows][kVectors];  // NOLINT(modernize-avoid-c-arrays)
  HWY_UNROLL(8)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = accumulate ? at.Load(c.Row(r) + v * lanes) : Splat<T>(0);
    }
  }
  for (int64_t k = 0; k < depth; ++k) {
    Vec<T> row[kVectors];  // NOLINT(modernize-avoid-c-arrays)
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) row[v] = at.Load(b.Row(k) + v * lanes);
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) {
      const Vec<T> factor = Splat(a.Row(r)[k * a.column_stride]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(factor, row[v], sums[r][v]);
    }
  }
  HWY_UNROLL(8)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) at.Store(sums[r][v], c.Row(r) + v * lanes);
  }
}

// All the rows of a strip of columns, whose part of b stays in the first-level cache.
template <int kVectors, typename T, typename Position>
HWY_NOINLINE void Strip(ProductSize size, Strided<const T> a, Strided<const T> b, Strided<T> c,
                        bool accumulate, Position at) {
  int64_t row = 0;
  // Eight rows run better as 4 + 4 than as 6 + 2.
  for (; row + 6 <= size.m && row + 8 != size.m; row += 6) {
    Block<6, kVectors>(size.k, a.From(row), b, c.From(row), accumulate, at);
  }
  for (; row + 4 <= size.m; row += 4) {
    Block<4, kVectors>(size.k, a.From(row), b, c.From(row), accumulate, at);
  }
  for (; row < size.m; ++row)
    Block<1, kVectors>(size.k, a.From(row), b, c.From(row), accumulate, at);
}

template <typename T>
void Multiply(ProductSize size, Strided<const T> a, Strided<const T> b, Strided<T> c,
              bool accumulate) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(Tag<T>()));
  int64_t column = 0;
  for (; column + kWidest * lanes <= size.n; column += kWidest * lanes) {
    Strip<kWidest>(size, a, b, c, accumulate, At<T, true>{column, 0});
  }
  for (; column + 2 * lanes <= size.n; column += 2 * lanes) {
    Strip<2>(size, a, b, c, accumulate, At<T, true>{column, 0});
  }
  for (; column < size.n; column += lanes) {
    Strip<1>(size, a, b, c, accumulate, At<T, false>{column, static_cast<size_t>(size.n - column)});
  }
}

}  // namespace

template <typename T>
GemmLoops<T> MakeGemmLoops() {
  return {Multiply<T>};
}

}  // namespace ortt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortt::cpu {

template <typename T>
GemmLoops<T> GemmLoops<T>::Find() {
  HWY_EXPORT_T(Table, MakeGemmLoops<T>);
  return HWY_DYNAMIC_DISPATCH_T(Table)();
}

template struct GemmLoops<float>;
template struct GemmLoops<double>;

}  // namespace ortt::cpu
#endif
