// Loops over the taps of one window of a channels-last image, vectorised along the channels.
#pragma once

#include <cstdint>
#include <span>

namespace ortt::cpu {

// A position in the kernel, and the pixel under it.
struct Tap {
  int32_t kernel;
  int32_t pixel;
};

using Taps = std::span<const Tap>;

// Images are [pixels, channels], weights are [kernel positions, channels], and `y` and `dy` are the
// channels of one pixel.
template <typename T>
struct ChannelLoops {
  static ChannelLoops Find();

  void (*convolve)(Taps taps, int64_t channels, const T* image, const T* weights, T* y);
  void (*add_weight_gradient)(Taps taps, int64_t channels, const T* image, const T* dy,
                              T* d_weights);
  void (*max)(Taps taps, int64_t channels, const T* image, T* y);
  void (*add_max_gradient)(Taps taps, int64_t channels, const T* image, const T* dy, T* d_image);
};

}  // namespace ortt::cpu
