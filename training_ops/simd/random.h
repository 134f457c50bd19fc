// Counter-based random numbers: Philox4x32-10 (Salmon and others, 2011).
#pragma once

#include <cstdint>

namespace ortt::cpu {

// Numbers come in blocks of 64. Number i is word i / 16 % 4 of the counter
// (i / 64 * 16 + i % 16, stream), so the sequence is the same for every vector width.
inline constexpr int64_t kRandomBlock = 64;

struct RandomStream {
  int64_t seed;
  int64_t stream;
};

// Returns the numbers [first, first + count) of the stream, each in [0, 1). The result points into
// `buffer`, which must have room for count + 2 * kRandomBlock numbers.
const float* DrawUniform(RandomStream stream, int64_t first, int64_t count, float* buffer);

}  // namespace ortt::cpu
