// Vector loops over tiles, which are blocks of a tensor small enough for the first-level cache.
// Fused element-wise programs and copies are built from these loops.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/base/dtype.h"

namespace ortt::cpu {

// A tile's size or its strides.
struct Extent {
  int64_t rows = 0;
  int64_t columns = 0;

  bool operator==(const Extent&) const = default;
};

// out[i] = f(a[i], b[i], c[i]), with as many inputs as f takes. `out` may be one of the inputs.
using TileLoop = void (*)(const void* a, const void* b, const void* c, void* out, int64_t count);

using TileCopy = void (*)(const void* from, Extent from_strides, void* to, Extent to_strides,
                          Extent size);

// Adds a dense tile into `totals`. A stride of 0 sums over that axis. The column stride is 0 or 1.
using TileSum = void (*)(const void* tile, Extent size, double* totals, Extent strides);

// The float32 loop for two steps that a pass has merged into one, or null for any other operator.
TileLoop FindMergedLoop(std::string_view op);
// Null for the many pairs of types that have only a plain loop.
TileLoop FindVectorCast(DType from, DType to);
TileLoop FindFloatWhere();
TileCopy FindTileCopy(DType dtype);
TileSum FindTileSum(DType dtype);

}  // namespace ortt::cpu
