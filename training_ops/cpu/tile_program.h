// The body of a fused element-wise node, as instructions over tiles that stay in the first-level
// cache.
#pragma once

#include <array>
#include <vector>

#include "core/graph/graph.h"
#include "training_ops/simd/tiles.h"

namespace ortt::cpu {

// Instructions name their operands by the body's value ids.
struct TileProgram {
  struct Instruction {
    TileLoop loop;
    std::array<ValueId, 3> inputs;
    ValueId output;
  };

  // `is_direct` says which inputs are read from their tensors; the others are gathered into
  // registers that they keep. Outputs are written to their tensors.
  TileProgram(const Graph& body, const std::vector<bool>& is_direct);

  // Whether the output may be written over the input.
  bool MayOverwrite(ValueId output, ValueId input) const {
    return last_read[input] <= written[output];
  }

  std::vector<Instruction> instructions;
  std::vector<ValueId> summed;  // For each output: the value that it sums, or kNoValue.
  std::vector<int> registers;   // For each value: its register, or -1.
  int register_count = 0;
  int64_t widest_element = 1;

  // For each value, an index into `instructions`. Sums read after the last one.
  std::vector<int> written, last_read;
};

}  // namespace ortt::cpu
