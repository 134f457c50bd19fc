#include "training_ops/common/loops.h"

namespace ortt {

Loops::Loops(const Dims& full_shape, const Dims& axes, const std::vector<Dims>& full_strides)
    : strides(full_strides.size()) {
  for (const int64_t axis : axes) {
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
}

}  // namespace ortt
