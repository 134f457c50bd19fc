// The index arithmetic with which a kernel visits several strided tensors in step.
#pragma once

#include "training_ops/gpu/launch.h"

namespace ortt::gpu {

// Counts through the `axes` of `shape`, the last fastest, with a list of strides for each tensor.
struct Walk {
  Walk(Launch& launch, const std::string& index, const Dims& shape, const Dims& axes,
       const std::vector<Dims>& strides);

  int64_t count = 1;
  std::string code;                  // To be run once the variable `index` has its value.
  std::vector<std::string> offsets;  // Then, an expression for each tensor.
};

}  // namespace ortt::gpu
