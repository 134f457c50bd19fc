// The loops that visit several strided tensors in step.
#pragma once

#include <vector>

#include "core/base/dims.h"

namespace ortt::cpu {

struct LoopNest {
  // Visits the axes of `full_shape` in `order`, merging those that every operand allows. The
  // result has at least two loops: the last are called rows and columns.
  LoopNest(const Dims& full_shape, const Dims& order, const std::vector<Dims>& full_strides);

  int64_t rows() const { return shape[shape.size() - 2]; }
  int64_t columns() const { return shape.back(); }
  int64_t row_stride(size_t operand) const { return strides[operand][shape.size() - 2]; }
  int64_t column_stride(size_t operand) const { return strides[operand].back(); }

  // The loops over tiles of the given size, and an operand's strides along them.
  Dims TileCounts(int64_t tile_rows, int64_t tile_columns) const;
  Dims TileStrides(size_t operand, int64_t tile_rows, int64_t tile_columns) const;

  Dims shape;
  std::vector<Dims> strides;  // For each operand.
};

}  // namespace ortt::cpu
