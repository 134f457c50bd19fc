#include "training_ops/cpu/loop_nest.h"

namespace ortt::cpu {

LoopNest::LoopNest(const Dims& full_shape, const Dims& order, const std::vector<Dims>& full_strides)
    : Loops(full_shape, order, full_strides) {
  while (shape.size() < 2) {
    shape.insert(shape.begin(), 1);
    for (Dims& operand : strides) operand.insert(operand.begin(), 0);
  }
}

Dims LoopNest::TileCounts(int64_t tile_rows, int64_t tile_columns) const {
  return Join(SubDims(shape, 0, -2),
              Dims{CeilDiv(rows(), tile_rows), CeilDiv(columns(), tile_columns)});
}

Dims LoopNest::TileStrides(size_t operand, int64_t tile_rows, int64_t tile_columns) const {
  return Join(SubDims(strides[operand], 0, -2),
              Dims{row_stride(operand) * tile_rows, column_stride(operand) * tile_columns});
}

}  // namespace ortt::cpu
