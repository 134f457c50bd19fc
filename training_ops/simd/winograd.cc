#include "training_ops/simd/winograd.h"

#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "training_ops/simd/winograd.cc"
#include <hwy/foreach_target.h>

#include "training_ops/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortt::cpu::HWY_NAMESPACE {
namespace {

using F = Vec<float>;
template <size_t kSize>
using Line = std::array<F, kSize>;

HWY_INLINE F Half(F x) { return hn::Mul(x, Splat(0.5F)); }

HWY_INLINE Line<4> FromInput(const Line<4>& x) {
  return {hn::Sub(x[0], x[2]), hn::Add(x[1], x[2]), hn::Sub(x[2], x[1]), hn::Sub(x[1], x[3])};
}

HWY_INLINE Line<4> FromWeights(const Line<3>& w) {
  const F ends = hn::Add(w[0], w[2]);
  return {w[0], Half(hn::Add(ends, w[1])), Half(hn::Sub(ends, w[1])), w[2]};
}

HWY_INLINE Line<2> ToOutput(const Line<4>& m) {
  return {hn::Add(hn::Add(m[0], m[1]), m[2]), hn::Sub(hn::Sub(m[1], m[2]), m[3])};
}

HWY_INLINE Line<4> FromOutputGradient(const Line<2>& d) {
  return {d[0], hn::Add(d[0], d[1]), hn::Sub(d[0], d[1]), hn::Neg(d[1])};
}

HWY_INLINE Line<3> ToWeightGradient(const Line<4>& d) {
  const F middle = Half(hn::Add(d[1], d[2]));
  return {hn::Add(d[0], middle), Half(hn::Sub(d[1], d[2])), hn::Add(middle, d[3])};
}

// Applies a transform to the rows of a tile, and then to its columns.
template <size_t kIn, size_t kOut, Line<kOut> (*kLine)(const Line<kIn>&)>
HWY_FLATTEN void BothAxes(const float* const* from, float* const* to, int64_t count) {
  ForEachVector<float>(count, [=](auto at) HWY_ATTR {
    std::array<Line<kOut>, kIn> rows;  // NOLINT(*-member-init)
    Line<kIn> line;                    // NOLINT(*-member-init)
    HWY_UNROLL(4)
    for (size_t row = 0; row < kIn; ++row) {
      HWY_UNROLL(4)
      for (size_t column = 0; column < kIn; ++column)
        line[column] = at.Load(from[row * kIn + column]);
      rows[row] = kLine(line);
    }
    HWY_UNROLL(4)
    for (size_t column = 0; column < kOut; ++column) {
      HWY_UNROLL(4)
      for (size_t row = 0; row < kIn; ++row) line[row] = rows[row][column];
      const Line<kOut> result = kLine(line);
      HWY_UNROLL(4)
      for (size_t row = 0; row < kOut; ++row) at.Store(result[row], to[row * kOut + column]);
    }
  });
}

}  // namespace

WinogradLoops MakeWinogradLoops() {
  return {BothAxes<4, 4, FromInput>, BothAxes<3, 4, FromWeights>, BothAxes<4, 2, ToOutput>,
          BothAxes<2, 4, FromOutputGradient>, BothAxes<4, 3, ToWeightGradient>};
}

}  // namespace ortt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortt::cpu {

HWY_EXPORT(MakeWinogradLoops);

WinogradLoops WinogradLoops::Find() { return HWY_DYNAMIC_DISPATCH(MakeWinogradLoops)(); }

}  // namespace ortt::cpu
#endif
