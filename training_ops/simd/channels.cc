#include "training_ops/simd/channels.h"

#include <array>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "training_ops/simd/channels.cc"
#include <hwy/foreach_target.h>

#include "training_ops/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortt::cpu::HWY_NAMESPACE {
namespace {

// Several windows at once share each load of the weights, and hide the latency of their sums.
template <int kWindows, typename T>
HWY_INLINE void ConvolveWindows(const WindowRun& run, int64_t& first, int64_t channels, const T* x,
                                const T* weights, T* y) {
  const int64_t x_step = run.source_step * channels, y_step = run.target_step * channels;
  const Taps taps = run.taps;
  for (; first + kWindows <= run.count; first += kWindows) {
    const T* const from = x + first * x_step;
    T* const to = y + run.target * channels + first * y_step;
    ForEachVector<T>(channels, [=](auto at) HWY_ATTR {
      Vec<T> sums[kWindows];  // NOLINT(modernize-avoid-c-arrays)
      HWY_UNROLL(4)
      for (Vec<T>& sum : sums) sum = Splat<T>(0);
      for (const Tap tap : taps) {
        const Vec<T> weight = at.Load(weights + tap.kernel * channels);
        const T* const pixel = from + tap.pixel * channels;
        HWY_UNROLL(4)
        for (int i = 0; i < kWindows; ++i)
          sums[i] = hn::MulAdd(at.Load(pixel + i * x_step), weight, sums[i]);
      }
      HWY_UNROLL(4)
      for (int i = 0; i < kWindows; ++i) at.Store(sums[i], to + i * y_step);
    });
  }
}

template <typename T>
HWY_FLATTEN void Convolve(const WindowRun& run, int64_t channels, const T* x, const T* weights,
                          T* y) {
  int64_t first = 0;
  ConvolveWindows<4>(run, first, channels, x, weights, y);
  ConvolveWindows<1>(run, first, channels, x, weights, y);
}

// Likewise, several taps share each load of the gradient.
template <int kTaps, typename T>
HWY_INLINE void AddGradientOfTaps(const WindowRun& run, size_t& first, int64_t channels, const T* x,
                                  const T* dy, T* d_weights) {
  const int64_t x_step = run.source_step * channels, y_step = run.target_step * channels;
  const int64_t count = run.count;
  dy += run.target * channels;
  for (; first + kTaps <= run.taps.size(); first += kTaps) {
    std::array<const T*, kTaps> pixels{};
    std::array<T*, kTaps> totals{};
    for (int i = 0; i < kTaps; ++i) {
      pixels[i] = x + run.taps[first + i].pixel * channels;
      totals[i] = d_weights + run.taps[first + i].kernel * channels;
    }
    ForEachVector<T>(channels, [=](auto at) HWY_ATTR {
      Vec<T> sums[kTaps];  // NOLINT(modernize-avoid-c-arrays)
      HWY_UNROLL(8)
      for (Vec<T>& sum : sums) sum = Splat<T>(0);
      for (int64_t window = 0; window < count; ++window) {
        const Vec<T> gradient = at.Load(dy + window * y_step);
        HWY_UNROLL(8)
        for (int i = 0; i < kTaps; ++i)
          sums[i] = hn::MulAdd(at.Load(pixels[i] + window * x_step), gradient, sums[i]);
      }
      HWY_UNROLL(8)
      for (int i = 0; i < kTaps; ++i) at.Store(hn::Add(sums[i], at.Load(totals[i])), totals[i]);
    });
  }
}

template <typename T>
HWY_FLATTEN void AddWeightGradient(const WindowRun& run, int64_t channels, const T* x, const T* dy,
                                   T* d_weights) {
  size_t first = 0;
  AddGradientOfTaps<6>(run, first, channels, x, dy, d_weights);
  AddGradientOfTaps<3>(run, first, channels, x, dy, d_weights);
  AddGradientOfTaps<1>(run, first, channels, x, dy, d_weights);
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
void Max(const WindowRun& run, int64_t channels, const T* x, T* y) {
  const Taps taps = run.taps;
  for (int64_t window = 0; window < run.count; ++window) {
    const T* const from = x + window * run.source_step * channels;
    T* const to = y + (run.target + window * run.target_step) * channels;
    ForEachVector<T>(channels, [=](auto at) HWY_ATTR {
      Vec<T> winner;
      at.Store(Largest(taps, channels, from, at, winner), to);
    });
  }
}

template <typename T>
void AddMaxGradient(const WindowRun& run, int64_t channels, const T* x, const T* dy, T* dx) {
  const Taps taps = run.taps;
  for (int64_t window = 0; window < run.count; ++window) {
    const int64_t shift = window * run.source_step * channels;
    const T* const gradient = dy + (run.target + window * run.target_step) * channels;
    ForEachVector<T>(channels, [=](auto at) HWY_ATTR {
      Vec<T> winner;
      Largest(taps, channels, x + shift, at, winner);
      for (size_t index = 0; index < taps.size(); ++index) {
        T* sums = dx + shift + taps[index].pixel * channels;
        const auto won = hn::Eq(winner, Splat(static_cast<T>(index)));
        at.Store(hn::Add(at.Load(sums), hn::IfThenElseZero(won, at.Load(gradient))), sums);
      }
    });
  }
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
