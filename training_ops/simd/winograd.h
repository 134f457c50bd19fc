// The transforms of Winograd's F(2x2, 3x3) and F(4x4, 3x3) (Lavin and Gray, 2016), vectorised along
// channels.
#pragma once

#include <cstdint>

namespace ortt::cpu {

struct WinogradLoops {
  // There is a pointer for each point of a square tile, in row-major order. Each points to `count`
  // channels.
  using Transform = void (*)(const float* const* from, float* const* to, int64_t count);

  // A tile of the result has `side` by `side` pixels, which is 2 or 4. A tile of the input, and any
  // transformed tile, has two more each way.
  static WinogradLoops Find(int64_t side);

  Transform from_input;
  Transform from_weights;
  Transform to_output;
  Transform from_output_gradient;  // This and the next are the transposes of the two above.
  Transform to_weight_gradient;
};

}  // namespace ortt::cpu
