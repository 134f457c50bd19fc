// Generates x86-64 code for a chain of simple element-wise nodes. The chain's values stay in vector
// registers, so it reads and writes all its tensors in one loop. Each node rounds exactly as its
// precompiled loop does, and so a value that backward recomputes is the one that forward had.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/graph/graph.h"
#include "training_ops/simd/tiles.h"

namespace ortt::cpu {

// A value of a fused node's body that the chain reads or writes in memory. The result of a sum is
// added to what is there: float32 if it varies by column, and otherwise float64.
struct ChainOperand {
  ValueId value;
  bool varies_by_row;
  bool varies_by_column;  // If so, it is contiguous along a row.
};

// Where an operand's tile is. The code changes `data`.
struct ChainTile {
  void* data;
  int64_t row_bytes;
};

class Chain {
 public:
  // Whether this processor has code generation, and it is switched on.
  static bool IsAvailable();
  static bool Takes(const Graph& body, const Node& node);

  // Null if the chain needs too many registers, or the system forbids generated code. Equal chains
  // share their code, whatever their shapes.
  static std::shared_ptr<const Chain> Compile(const Graph& body, std::span<const Node> nodes,
                                              const std::vector<ChainOperand>& operands);

  // `tiles` has an entry for each operand.
  void operator()(ChainTile* tiles, Extent size) const { entry_(tiles, size.rows, size.columns); }

 private:
  std::shared_ptr<const void> code_;
  void (*entry_)(ChainTile* tiles, int64_t rows, int64_t columns) = nullptr;
};

}  // namespace ortt::cpu
