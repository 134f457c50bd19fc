// Vector loops over tiles: the pieces from which fused element-wise programs and copies are run.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/base/dtype.h"

namespace ortt::cpu {

// Two numbers, for the rows and the columns of a tile.
struct Extent {
  int64_t rows = 0;
  int64_t columns = 0;

  bool operator==(const Extent&) const = default;
};

// out[i] = f(a[i], b[i], c[i]), with as many inputs as f takes. `out` may be one of the inputs.
using TileLoop = void (*)(const void* a, const void* b, const void* c, void* out, int64_t count);

using TileCopy = void (*)(const void* from, Extent from_strides, void* to, Extent to_strides,
                          Extent size);

// Adds a dense tile into totals. Their column stride is 0 or 1, and either stride may be 0.
using TileSum = void (*)(const void* tile, Extent size, double* totals, Extent strides);

// The loop for an operator on float32, or for one such as "Cast from bool". Null if there is none.
TileLoop FindFloatLoop(std::string_view op);
TileCopy FindTileCopy(DType dtype);
TileSum FindTileSum(DType dtype);

}  // namespace ortt::cpu
