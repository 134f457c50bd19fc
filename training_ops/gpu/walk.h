// Generates the index arithmetic with which a kernel iterates over several strided tensors
// together.
#pragma once

#include "training_ops/gpu/launch.h"

namespace ortt::gpu {

// Turns a flat index over the `axes` of `shape`, the last of which varies fastest, into an offset
// in each tensor. There is one list of strides for each tensor.
struct Walk {
  Walk(Launch& launch, const std::string& index, const Dims& shape, const Dims& axes,
       const std::vector<Dims>& strides);

  int64_t count = 1;
  std::string code;                  // Must come after the index variable is defined.
  std::vector<std::string> offsets;  // An expression for each tensor, valid after `code`.
  std::vector<std::string> steps;    // The same for its stride in the innermost loop.
};

}  // namespace ortt::gpu
