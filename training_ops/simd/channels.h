// Loops over the windows of channels-last images, vectorised along the channels.
#pragma once

#include <cstdint>
#include <span>

namespace ortt::cpu {

// A position in the kernel, and the pixel under it. Pixels are numbered through the batch.
struct Tap {
  int64_t kernel;
  int64_t pixel;
};

using Taps = std::span<const Tap>;

// Evenly spaced windows. `taps` are those of the first that do not fall on padding, and each later
// window has them `source_step` pixels further on. Each window belongs to one target pixel.
struct WindowRun {
  Taps taps;
  int64_t target, count, target_step, source_step;
};

// Images are [pixels, channels], and weights are [kernel positions, channels]. The taps refer to
// `x` and `dx`, and the targets to `y` and `dy`.
template <typename T>
struct ChannelLoops {
  static ChannelLoops Find();

  void (*convolve)(const WindowRun& run, int64_t channels, const T* x, const T* weights, T* y);
  void (*add_weight_gradient)(const WindowRun& run, int64_t channels, const T* x, const T* dy,
                              T* d_weights);
  void (*max)(const WindowRun& run, int64_t channels, const T* x, T* y);
  void (*add_max_gradient)(const WindowRun& run, int64_t channels, const T* x, const T* dy, T* dx);
};

}  // namespace ortt::cpu
