// The fewest loops that visit several strided tensors in step.
#pragma once

#include <vector>

#include "core/base/dims.h"

namespace ortt {

struct Loops {
  // Visits the `axes` of `full_shape` in that order. It leaves out those of size 1, and merges
  // those that every operand allows.
  Loops(const Dims& full_shape, const Dims& axes, const std::vector<Dims>& full_strides);

  Dims shape;
  std::vector<Dims> strides;  // For each operand.
};

}  // namespace ortt
