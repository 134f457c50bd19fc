// The body of a fused element-wise node, as instructions over tiles that stay in the first-level
// cache. An instruction is a precompiled loop for one node, or generated code for a chain of them.
#pragma once

#include <array>
#include <vector>

#include "core/graph/graph.h"
#include "training_ops/cpu/chain_compiler.h"
#include "training_ops/cpu/loop_nest.h"
#include "training_ops/simd/tiles.h"

namespace ortt::cpu {

// The fastest loop for an element-wise operator, given the types of its last input and its result.
// Null if those types are not supported.
TileLoop FindLoop(const std::string& op, const Attributes& attributes, DType input, DType output);

// A register is a tile of scratch memory. Instructions name their operands by the body's value ids.
struct TileProgram {
  struct Instruction {
    TileLoop loop = nullptr;
    std::array<ValueId, 3> inputs{};
    ValueId output = kNoValue;

    std::shared_ptr<const Chain> chain;  // It replaces the fields above.
    std::vector<ChainOperand> operands;
  };

  // How a value is laid out in memory.
  enum class Home {
    kTile,     // As a dense tile: in a register, or in an input or an output that is dense itself.
    kStrided,  // An input whose rows chains read where they are. Loops still need it as a tile.
    kRowSums,  // A sum that a chain adds straight to its totals.
    kColumnSums,  // A sum that a chain adds to one row of float32.
  };

  // `nest` has the strides of the body's inputs, and then of its outputs.
  TileProgram(const Graph& body, const LoopNest& nest, bool generates_code);

  // Whether the output may be written over the input.
  bool MayOverwrite(ValueId output, ValueId input) const {
    return last_read[input] <= written[output];
  }

  std::vector<Instruction> instructions;
  std::vector<ValueId> summed;  // For each output: the value that it sums, or kNoValue.
  std::vector<Home> homes;      // For each value.
  std::vector<int> registers;   // For each value: its register, or -1.
  int register_count = 0;
  int64_t widest_element = 1;

  // For each value, the index of the node that writes it and of the last one that reads it. A sum
  // that is not in a chain counts as reading after the last node.
  std::vector<int> written, last_read;
};

}  // namespace ortt::cpu
