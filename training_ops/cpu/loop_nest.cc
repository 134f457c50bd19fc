#include "training_ops/cpu/loop_nest.h"

#include <algorithm>

namespace ortt::cpu {

LoopNest::LoopNest(const Dims& full_shape, const Dims& order, const std::vector<Dims>& full_strides)
    : strides(full_strides.size()) {
  for (const int64_t axis : order) {
    const int64_t size = full_shape[axis];
    if (size == 1) continue;
    bool merges = !shape.empty();
    for (size_t i = 0; merges && i < strides.size(); ++i) {
      merges = strides[i].back() == full_strides[i][axis] * size;
    }
    if (!merges) shape.push_back(1);
    shape.back() *= size;
    for (size_t i = 0; i < strides.size(); ++i) {
      strides[i].resize(shape.size());
      strides[i].back() = full_strides[i][axis];
    }
  }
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
