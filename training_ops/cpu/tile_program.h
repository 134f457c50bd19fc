// The body of a fused element-wise node, as instructions over tiles that stay in the first-level
// cache.
#pragma once

#include <array>
#include <vector>

#include "core/graph/graph.h"
#include "training_ops/simd/tiles.h"

namespace ortt::cpu {

// The fastest loop for an element-wise operator, given the types of its last input and its result.
// Null if those types are not supported.
TileLoop FindLoop(const std::string& op, const Attributes& attributes, DType input, DType output);

// A register is a tile of scratch memory. Instructions name their operands by the body's value ids.
struct TileProgram {
  struct Instruction {
    TileLoop loop;
    std::array<ValueId, 3> inputs;
    ValueId output;
  };

  // `is_direct` says which inputs are read straight from their tensors. Each of the others is
  // gathered into a register reserved for it. Outputs are written straight to their tensors.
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

  // For each value, the index of the instruction that writes it and of the last one that reads it.
  // A sum counts as reading after the last instruction.
  std::vector<int> written, last_read;
};

}  // namespace ortt::cpu
