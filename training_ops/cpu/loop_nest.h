// A nest of loops whose innermost two are tiled.
#pragma once

#include "training_ops/common/loops.h"

namespace ortt::cpu {

struct LoopNest : Loops {
  // The nest always has at least two loops. The innermost two are called rows and columns.
  LoopNest(const Dims& full_shape, const Dims& order, const std::vector<Dims>& full_strides);

  int64_t rows() const { return shape[shape.size() - 2]; }
  int64_t columns() const { return shape.back(); }
  int64_t row_stride(size_t operand) const { return strides[operand][shape.size() - 2]; }
  int64_t column_stride(size_t operand) const { return strides[operand].back(); }

  // The number of tiles of the given size along each loop, and an operand's strides between tiles.
  Dims TileCounts(int64_t tile_rows, int64_t tile_columns) const;
  Dims TileStrides(size_t operand, int64_t tile_rows, int64_t tile_columns) const;
};

}  // namespace ortt::cpu
