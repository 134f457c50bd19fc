// Chooses how the kernel of a fused element-wise node walks through memory.
#pragma once

#include "core/runtime/provider.h"

namespace ortt::gpu {

struct ChainLayout {
  // Also lays out the outputs.
  explicit ChainLayout(KernelContext& context);

  // Whether a value of this shape is the same for all the terms of a result.
  bool IsPerResult(const Dims& value_shape) const;

  // Whether an operand's neighbours along the vectors are adjacent, in blocks of `width`.
  bool IsVector(size_t operand) const;

  Dims shape, kept;             // The second has the size 1 on each axis that is summed.
  Dims result_axes, term_axes;  // From the outermost loop to the innermost.
  // These two have the inputs, and then the outputs. The strides are broadcast to `shape`.
  std::vector<Dims> strides;
  Dims piece_strides;  // 0 unless the operand's first axis counts pieces.

  bool terms_are_adjacent = false;  // If so, vectors lie along the terms, and not the results.
  int64_t width = 1;                // The elements in a vector.
};

}  // namespace ortt::gpu
