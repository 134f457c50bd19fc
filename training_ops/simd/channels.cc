#include "training_ops/simd/channels.h"

#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "training_ops/simd/channels.cc"
#include <hwy/foreach_target.h>

#include "training_ops/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortt::cpu::HWY_NAMESPACE {
namespace {

template <typename T>
void Convolve(Taps taps, int64_t channels, const T* image, const T* weights, T* y) {
  ForEachVector<T>(channels, [=](auto at) HWY_ATTR {
    Vec<T> sum = Splat<T>(0);
    for (const Tap tap : taps) {
      sum = hn::MulAdd(at.Load(image + tap.pixel * channels),
                       at.Load(weights + tap.kernel * channels), sum);
    }
    at.Store(sum, y);
  });
}

template <typename T>
void AddWeightGradient(Taps taps, int64_t channels, const T* image, const T* dy, T* d_weights) {
  for (const Tap tap : taps) {
    const T* x = image + tap.pixel * channels;
    T* sums = d_weights + tap.kernel * channels;
    ForEachVector<T>(channels, [=](auto at) HWY_ATTR {
      at.Store(hn::MulAdd(at.Load(x), at.Load(dy), at.Load(sums)), sums);
    });
  }
}

// Returns the largest element, and stores the index of its tap in `winner`. A tie goes to the first
// tap. If there are NaNs, the last NaN is chosen.
template <typename T, typename Position>
HWY_INLINE Vec<T> Largest(Taps taps, int64_t channels, const T* image, Position at,
                          Vec<T>& winner) {
  Vec<T> best = Splat(-std::numeric_limits<T>::infinity());
  winner = Splat<T>(0);
  for (size_t index = 0; index < taps.size(); ++index) {
    const Vec<T> x = at.Load(image + taps[index].pixel * channels);
    const auto wins = hn::Or(hn::Gt(x, best), hn::IsNaN(x));
    best = hn::IfThenElse(wins, x, best);
    winner = hn::IfThenElse(wins, Splat(static_cast<T>(index)), winner);
  }
  return best;
}

template <typename T>
void Max(Taps taps, int64_t channels, const T* image, T* y) {
  ForEachVector<T>(channels, [=](auto at) HWY_ATTR {
    Vec<T> winner;
    at.Store(Largest(taps, channels, image, at, winner), y);
  });
}

template <typename T>
void AddMaxGradient(Taps taps, int64_t channels, const T* image, const T* dy, T* d_image) {
  ForEachVector<T>(channels, [=](auto at) HWY_ATTR {
    Vec<T> winner;
    Largest(taps, channels, image, at, winner);
    for (size_t index = 0; index < taps.size(); ++index) {
      T* sums = d_image + taps[index].pixel * channels;
      const auto won = hn::Eq(winner, Splat(static_cast<T>(index)));
      at.Store(hn::Add(at.Load(sums), hn::IfThenElseZero(won, at.Load(dy))), sums);
    }
  });
}

}  // namespace

template <typename T>
ChannelLoops<T> MakeChannelLoops() {
  return {Convolve<T>, AddWeightGradient<T>, Max<T>, AddMaxGradient<T>};
}

}  // namespace ortt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortt::cpu {

template <typename T>
ChannelLoops<T> ChannelLoops<T>::Find() {
  HWY_EXPORT_T(Table, MakeChannelLoops<T>);
  return HWY_DYNAMIC_DISPATCH_T(Table)();
}

template struct ChannelLoops<float>;
template struct ChannelLoops<double>;

}  // namespace ortt::cpu
#endif
