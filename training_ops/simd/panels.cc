#include "training_ops/simd/panels.h"

#include <algorithm>
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "training_ops/simd/panels.cc"
#include <hwy/foreach_target.h>

#include "training_ops/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortt::cpu::HWY_NAMESPACE {
namespace {

using F = Vec<float>;
constexpr int64_t kLanes = hn::MaxLanes(Tag<float>());
constexpr int64_t kCacheLine = 64;

// A tile's sums, one row of the panel and one element of the left operand fill the registers.
constexpr int kWidest = HWY_REGISTERS >= 32 ? 4 : 2;
// A narrow panel stays in the first-level cache. A wide one would have to be very short for that,
// so it is fetched from the second level as it is used, and can then be longer.
constexpr bool kStreamsPanels = kWidest * kLanes >= 64;
constexpr int64_t kDepth = kStreamsPanels ? 384 : 256;
constexpr int64_t kPitch = kDepth + 16;
constexpr int64_t kBlockRows = kStreamsPanels ? 336 : 144;

HWY_INLINE void FetchOne(Lookahead& ahead, const std::byte*& at, const std::byte*& end) {
  if (HWY_UNLIKELY(at >= end)) {
    if (ahead.next_line == ahead.count) return;
    at = ahead.lines[ahead.next_line++];
    end = at + ahead.bytes;
    at -= reinterpret_cast<uintptr_t>(at) % kCacheLine;
  }
  __builtin_prefetch(at, 0, 2);
  at += kCacheLine;
}

// Where a tile's rows go, and what is added to each.
struct TileTarget {
  std::array<float*, kTileRows> c;
  std::array<const float*, kTileRows> addend;
  int64_t last_lanes;
};

template <int kRows, int kVectors>
HWY_NOINLINE void Tile(int64_t depth, const float* left, const float* panel, const TileTarget& to,
                       Lookahead& ahead) {
  const Tag<float> tag;
  F sums[kRows][kVectors];  // NOLINT(modernize-avoid-c-arrays)
  HWY_UNROLL(8)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = hn::Zero(tag);
      __builtin_prefetch(to.c[r] + (v + 1) * kLanes - 1, 1, 2);
    }
  }
  const auto add_next_depth = [&]() HWY_ATTR __attribute__((always_inline)) {
    F row[kVectors];  // NOLINT(modernize-avoid-c-arrays)
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      row[v] = hn::LoadU(tag, panel + v * kLanes);
      if (kStreamsPanels && kVectors > 1) __builtin_prefetch(panel + (4 * kVectors + v) * kLanes);
    }
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) {
      const F factor = Splat(left[r * kPitch]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(factor, row[v], sums[r][v]);
    }
    ++left;
    panel += kVectors * kLanes;
  };
  const std::byte *at = ahead.at, *end = ahead.end;
  for (; depth >= 4; depth -= 4) {
    FetchOne(ahead, at, end);
    HWY_UNROLL(4)
    for (int k = 0; k < 4; ++k) add_next_depth();
  }
  for (; depth > 0; --depth) add_next_depth();
  ahead.at = at;
  ahead.end = end;

  const bool is_whole = to.last_lanes == kLanes;
  HWY_UNROLL(8)
  for (int r = 0; r < kRows; ++r) {
    const float* const addend = to.addend[r];
    float* const c = to.c[r];
    const auto finish = [&](F sum, auto position) HWY_ATTR __attribute__((always_inline)) {
      position.Store(addend != nullptr ? hn::Add(sum, position.Load(addend)) : sum, c);
    };
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      if (v + 1 < kVectors || is_whole) {
        finish(sums[r][v], At<float, true>{v * kLanes, 0});
      } else {
        finish(sums[r][v], At<float, false>{v * kLanes, static_cast<size_t>(to.last_lanes)});
      }
    }
  }
}

template <int kVectors = kWidest>
void MultiplyPanel(ProductSize size, const float* left, const float* panel,
                   Strided<const float> addend, Strided<float> c, const int64_t* rows,
                   Lookahead& ahead) {
  if constexpr (kVectors > 1) {
    if (size.n <= (kVectors - 1) * kLanes)
      return MultiplyPanel<kVectors - 1>(size, left, panel, addend, c, rows, ahead);
  }
  TileTarget to{.last_lanes = size.n - (kVectors - 1) * kLanes};
  int64_t row = 0;
  const auto tile = [&]<int kRows>() HWY_ATTR {
    for (int r = 0; r < kRows; ++r) {
      const int64_t place = rows != nullptr ? rows[row + r] : row + r;
      to.c[r] = c.Row(place);
      to.addend[r] = addend.data != nullptr ? addend.Row(place) : nullptr;
    }
    Tile<kRows, kVectors>(size.k, left + row * kPitch, panel, to, ahead);
    row += kRows;
  };
  // Eight rows run better as 4 + 4 than as 6 + 2.
  while (row + kTileRows <= size.m && row + 8 != size.m) tile.template operator()<kTileRows>();
  while (row + 4 <= size.m) tile.template operator()<4>();
  while (row + 2 <= size.m) tile.template operator()<2>();
  if (row < size.m) tile.template operator()<1>();
}

template <typename T>
void WidenRows(Lines from, int64_t count, int64_t length, Strided<float> to) {
  for (int64_t line = 0; line < count; ++line) {
    const auto* source = reinterpret_cast<const hwy::MakeUnsigned<T>*>(from[line]);
    float* const target = to.Row(line);
    ForEachVector<float>(length, [=](auto at) HWY_ATTR {
      const auto elements = hn::BitCast(hn::Rebind<T, Tag<float>>(), at.Load(source));
      if constexpr (std::is_same_v<T, float>) {
        hn::StoreU(elements, Tag<float>(), target + at.index);
      } else {
        hn::StoreU(hn::PromoteTo(Tag<float>(), elements), Tag<float>(), target + at.index);
      }
    });
  }
}

void PackAsRows(Lines from, int64_t count, int64_t length, Strided<float> to) {
  if (from.dtype == DType::kFloat32) return WidenRows<float>(from, count, length, to);
  if (from.dtype == DType::kBFloat16) return WidenRows<hwy::bfloat16_t>(from, count, length, to);
  WidenRows<hwy::float16_t>(from, count, length, to);
}

using LineGroup = std::array<const float*, kLanes>;

// Four elements from every fourth line. The loads place them, which spares shuffles across blocks.
template <int kBlock = kLanes / 4 - 1>
HWY_INLINE F Quarters(const LineGroup& lines, int first, int64_t at) {
  const auto block = hn::LoadU(hn::FixedTag<float, 4>(), lines[first + 4 * kBlock] + at);
  if constexpr (kBlock == 0) {
    return hn::ResizeBitCast(Tag<float>(), block);
  } else {
    return hn::InsertBlock<kBlock>(Quarters<kBlock - 1>(lines, first, at), block);
  }
}

HWY_INLINE void Transpose(const LineGroup& lines, int64_t length, Strided<float> to) {
  const Tag<float> tag;
  int64_t at = 0;
  for (; at + 4 <= length; at += 4) {
    const F r0 = Quarters(lines, 0, at), r1 = Quarters(lines, 1, at);
    const F r2 = Quarters(lines, 2, at), r3 = Quarters(lines, 3, at);
    const F low02 = hn::InterleaveLower(tag, r0, r2), high02 = hn::InterleaveUpper(tag, r0, r2);
    const F low13 = hn::InterleaveLower(tag, r1, r3), high13 = hn::InterleaveUpper(tag, r1, r3);
    hn::StoreU(hn::InterleaveLower(tag, low02, low13), tag, to.Row(at));
    hn::StoreU(hn::InterleaveUpper(tag, low02, low13), tag, to.Row(at + 1));
    hn::StoreU(hn::InterleaveLower(tag, high02, high13), tag, to.Row(at + 2));
    hn::StoreU(hn::InterleaveUpper(tag, high02, high13), tag, to.Row(at + 3));
  }
  for (; at < length; ++at) {
    for (int64_t lane = 0; lane < kLanes; ++lane) to.Row(at)[lane] = lines[lane][at];
  }
}

// The last line is repeated to fill a vector.
void PackAsColumns(Lines from, int64_t count, int64_t length, Strided<float> to) {
  constexpr int64_t kPiece = 128;
  alignas(kCacheLine) std::array<float, kLanes * kPiece> widened;  // NOLINT(*-member-init)
  const bool is_half = from.dtype != DType::kFloat32;
  for (int64_t first = 0; first < count; first += kLanes) {
    const int64_t present = std::min(kLanes, count - first);
    LineGroup lines{};
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const int64_t line = std::min(lane, present - 1);
      lines[lane] =
          is_half ? &widened[line * kPiece] : reinterpret_cast<const float*>(from[first + line]);
    }
    const int64_t step = is_half ? kPiece : length;
    for (int64_t at = 0; at < length; at += step) {
      const int64_t piece = std::min(step, length - at);
      if (is_half) PackAsRows(from.From(first, at), present, piece, {widened.data(), kPiece});
      Transpose(lines, piece, to.At(at, first));
    }
  }
}

// It stops soon after the first other element, so a dense line costs little.
template <typename Bits>
bool HasOnlySigns(const Bits* x, int64_t count) {
  constexpr int64_t kStep = 128;
  const Tag<Bits> tag;
  for (int64_t first = 0; first < count; first += kStep) {
    Vec<Bits> seen = hn::Zero(tag);
    ForEachVector<Bits>(std::min(kStep, count - first),
                        [&](auto at) HWY_ATTR { seen = hn::Or(seen, at.Load(x + first)); });
    if (!hn::AllTrue(tag, hn::Eq(hn::ShiftLeft<1>(seen), hn::Zero(tag)))) return false;
  }
  return true;
}

bool IsZero(const std::byte* x, DType dtype, int64_t count) {
  return dtype == DType::kFloat32 ? HasOnlySigns(reinterpret_cast<const uint32_t*>(x), count)
                                  : HasOnlySigns(reinterpret_cast<const uint16_t*>(x), count);
}

}  // namespace

PanelLoops MakePanelLoops() {
  return {kLanes,        kDepth,          kPitch, kWidest * kLanes, kBlockRows, PackAsRows,
          PackAsColumns, MultiplyPanel<>, IsZero};
}

}  // namespace ortt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortt::cpu {

HWY_EXPORT(MakePanelLoops);

PanelLoops PanelLoops::Find() { return HWY_DYNAMIC_DISPATCH(MakePanelLoops)(); }

}  // namespace ortt::cpu
#endif
