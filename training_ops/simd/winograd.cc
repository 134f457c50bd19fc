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

HWY_INLINE F Times(double factor, F x) { return hn::Mul(Like(x, factor), x); }
HWY_INLINE F Plus(F x, double factor, F y) { return hn::MulAdd(Like(y, factor), y, x); }

// It interpolates at 0, 1, -1 and infinity.
struct SmallTile {
  static constexpr size_t kSide = 2;

  static HWY_INLINE Line<4> FromInput(const Line<4>& x) {
    return {hn::Sub(x[0], x[2]), hn::Add(x[1], x[2]), hn::Sub(x[2], x[1]), hn::Sub(x[1], x[3])};
  }

  static HWY_INLINE Line<4> FromWeights(const Line<3>& w) {
    const F ends = hn::Add(w[0], w[2]);
    return {w[0], Times(0.5, hn::Add(ends, w[1])), Times(0.5, hn::Sub(ends, w[1])), w[2]};
  }

  static HWY_INLINE Line<2> ToOutput(const Line<4>& m) {
    return {hn::Add(hn::Add(m[0], m[1]), m[2]), hn::Sub(hn::Sub(m[1], m[2]), m[3])};
  }

  static HWY_INLINE Line<4> FromOutputGradient(const Line<2>& d) {
    return {d[0], hn::Add(d[0], d[1]), hn::Sub(d[0], d[1]), hn::Neg(d[1])};
  }

  static HWY_INLINE Line<3> ToWeightGradient(const Line<4>& d) {
    const F middle = Times(0.5, hn::Add(d[1], d[2]));
    return {hn::Add(d[0], middle), Times(0.5, hn::Sub(d[1], d[2])), hn::Add(middle, d[3])};
  }
};

// It interpolates at 0, a, -a, b, -b and infinity. This a and b give less than half the rounding
// error of the usual 1 and 2.
struct LargeTile {
  static constexpr size_t kSide = 4;
  static constexpr double kA = 0.625, kB = 1.5, kAA = kA * kA, kBB = kB * kB;
  // The denominators of Lagrange's polynomials, inverted.
  static constexpr double kAtZero = 1 / (kAA * kBB);
  static constexpr double kAtA = 1 / (2 * kAA * (kAA - kBB)), kAtB = 1 / (2 * kBB * (kBB - kAA));

  static HWY_INLINE Line<6> FromInput(const Line<6>& x) {
    const F even_a = Plus(x[4], -kBB, x[2]), odd_a = Plus(x[3], -kBB, x[1]);
    const F even_b = Plus(x[4], -kAA, x[2]), odd_b = Plus(x[3], -kAA, x[1]);
    return {Plus(even_a, -kAA, Plus(x[2], -kBB, x[0])),
            Plus(even_a, kA, odd_a),
            Plus(even_a, -kA, odd_a),
            Plus(even_b, kB, odd_b),
            Plus(even_b, -kB, odd_b),
            Plus(Plus(x[5], -kBB, x[3]), -kAA, odd_a)};
  }

  static HWY_INLINE Line<6> FromWeights(const Line<3>& w) {
    const F even_a = Times(kAtA, Plus(w[0], kAA, w[2])),
            even_b = Times(kAtB, Plus(w[0], kBB, w[2]));
    return {Times(kAtZero, w[0]),           Plus(even_a, kA * kAtA, w[1]),
            Plus(even_a, -kA * kAtA, w[1]), Plus(even_b, kB * kAtB, w[1]),
            Plus(even_b, -kB * kAtB, w[1]), w[2]};
  }

  static HWY_INLINE Line<4> ToOutput(const Line<6>& m) {
    const F even_a = hn::Add(m[1], m[2]), odd_a = Times(kA, hn::Sub(m[1], m[2]));
    const F even_b = hn::Add(m[3], m[4]), odd_b = Times(kB, hn::Sub(m[3], m[4]));
    return {hn::Add(m[0], hn::Add(even_a, even_b)), hn::Add(odd_a, odd_b),
            Plus(Times(kAA, even_a), kBB, even_b), Plus(Plus(m[5], kAA, odd_a), kBB, odd_b)};
  }

  static HWY_INLINE Line<6> FromOutputGradient(const Line<4>& d) {
    const F even_a = Plus(d[0], kAA, d[2]), odd_a = Plus(d[1], kAA, d[3]);
    const F even_b = Plus(d[0], kBB, d[2]), odd_b = Plus(d[1], kBB, d[3]);
    return {d[0],
            Plus(even_a, kA, odd_a),
            Plus(even_a, -kA, odd_a),
            Plus(even_b, kB, odd_b),
            Plus(even_b, -kB, odd_b),
            d[3]};
  }

  static HWY_INLINE Line<3> ToWeightGradient(const Line<6>& d) {
    const F even_a = Times(kAtA, hn::Add(d[1], d[2])), even_b = Times(kAtB, hn::Add(d[3], d[4]));
    return {Plus(hn::Add(even_a, even_b), kAtZero, d[0]),
            Plus(Times(kA * kAtA, hn::Sub(d[1], d[2])), kB * kAtB, hn::Sub(d[3], d[4])),
            Plus(Plus(d[5], kAA, even_a), kBB, even_b)};
  }
};

// Applies a transform to the rows of a tile, and then to its columns.
template <size_t kIn, size_t kOut, Line<kOut> (*kLine)(const Line<kIn>&)>
HWY_FLATTEN void BothAxes(const float* const* from, float* const* to, int64_t count) {
  ForEachVector<float>(count, [=](auto at) HWY_ATTR {
    std::array<Line<kOut>, kIn> rows;  // NOLINT(*-member-init)
    Line<kIn> line;                    // NOLINT(*-member-init)
    HWY_UNROLL(6)
    for (size_t row = 0; row < kIn; ++row) {
      HWY_UNROLL(6)
      for (size_t column = 0; column < kIn; ++column)
        line[column] = at.Load(from[row * kIn + column]);
      rows[row] = kLine(line);
    }
    HWY_UNROLL(6)
    for (size_t column = 0; column < kOut; ++column) {
      HWY_UNROLL(6)
      for (size_t row = 0; row < kIn; ++row) line[row] = rows[row][column];
      const Line<kOut> result = kLine(line);
      HWY_UNROLL(6)
      for (size_t row = 0; row < kOut; ++row) at.Store(result[row], to[row * kOut + column]);
    }
  });
}

template <typename Tile>
WinogradLoops LoopsOf() {
  constexpr size_t kSide = Tile::kSide, kWide = kSide + 2;
  return {BothAxes<kWide, kWide, Tile::FromInput>, BothAxes<3, kWide, Tile::FromWeights>,
          BothAxes<kWide, kSide, Tile::ToOutput>, BothAxes<kSide, kWide, Tile::FromOutputGradient>,
          BothAxes<kWide, 3, Tile::ToWeightGradient>};
}

}  // namespace

WinogradLoops MakeWinogradLoops(int64_t side) {
  return side == SmallTile::kSide ? LoopsOf<SmallTile>() : LoopsOf<LargeTile>();
}

}  // namespace ortt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortt::cpu {

HWY_EXPORT(MakeWinogradLoops);

WinogradLoops WinogradLoops::Find(int64_t side) {
  return HWY_DYNAMIC_DISPATCH(MakeWinogradLoops)(side);
}

}  // namespace ortt::cpu
#endif
