// Which pixels each window meets, worked out once so that kernels need no geometry.
#pragma once

#include <vector>

#include "training_ops/definitions/window.h"
#include "training_ops/simd/channels.h"

namespace ortt::cpu {

// Padding has no taps.
class TapTable {
 public:
  // For each output pixel, the input pixels that it reads.
  static TapTable Forward(const Window& window);
  // For each input pixel, the output pixels that read it.
  static TapTable Backward(const Window& window);

  // The pixels that the table is indexed by, and those that its taps name.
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
