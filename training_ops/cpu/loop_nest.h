// Loops whose innermost two are cut into tiles.
#pragma once

#include "training_ops/common/loops.h"

namespace ortt::cpu {

struct LoopNest : Loops {
  // There are at least two loops: the last are called rows and columns.
  LoopNest(const Dims& full_shape, const Dims& order, const std::vector<Dims>& full_strides);

  int64_t rows() const { return shape[shape.size() - 2]; }
  int64_t columns() const { return shape.back(); }
  int64_t row_stride(size_t operand) const { return strides[operand][shape.size() - 2]; }
  int64_t column_stride(size_t operand) const { return strides[operand].back(); }

  // The loops over tiles of the given size, and an operand's strides along them.
  Dims TileCounts(int64_t tile_rows, int64_t tile_columns) const;
  Dims TileStrides(size_t operand, int64_t tile_rows, int64_t tile_columns) const;
};

}  // namespace ortt::cpu
