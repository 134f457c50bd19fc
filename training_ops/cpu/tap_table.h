// A precomputed table of the pixels that each window covers, so that kernels do no index arithmetic
// for strides, dilation or padding.
#pragma once

#include <vector>

#include "training_ops/definitions/window.h"
#include "training_ops/simd/channels.h"

namespace ortt::cpu {

// A tap pairs a position in the kernel with a pixel. Positions that fall on padding are left out.
class TapTable {
 public:
  // For each output pixel, the input pixels that it reads.
  static TapTable Forward(const Window& window);
  // For each input pixel, the output pixels that read it.
  static TapTable Backward(const Window& window);

  // The number of pixels that index the table, and of pixels that the taps refer to.
  int64_t targets() const { return std::ssize(starts_) - 1; }
  int64_t sources() const { return sources_; }

  Taps operator[](int64_t pixel) const {
    return {taps_.data() + starts_[pixel], taps_.data() + starts_[pixel + 1]};
  }

 private:
  int64_t sources_ = 0;
  std::vector<int64_t> starts_ = {0};
  std::vector<Tap> taps_;
};

}  // namespace ortt::cpu
