// The transforms of Winograd's F(2x2, 3x3) (Lavin and Gray, 2016), vectorised along channels.
#pragma once

#include <cstdint>

namespace ortt::cpu {

struct WinogradLoops {
  // There is a pointer for each point of a square tile, in row-major order. Each points to `count`
  // channels.
  using Transform = void (*)(const float* const* from, float* const* to, int64_t count);

  static WinogradLoops Find();

  Transform from_input;            // 4x4 to 4x4
  Transform from_weights;          // 3x3 to 4x4
  Transform to_output;             // 4x4 to 2x2
  Transform from_output_gradient;  // This and the next are the transposes of the two above.
  Transform to_weight_gradient;
};

}  // namespace ortt::cpu
