// The smallest nest of loops that iterates over several strided tensors together.
#pragma once

#include <vector>

#include "core/base/dims.h"

namespace ortt {

struct Loops {
  // Iterates over the `axes` of `full_shape` in that order. Axes of size 1 are dropped, and
  // neighbouring axes are merged where the strides of every operand allow it.
  Loops(const Dims& full_shape, const Dims& axes, const std::vector<Dims>& full_strides);

  Dims shape;
  std::vector<Dims> strides;  // For each operand.
};

}  // namespace ortt
