// Fuses element-wise nodes for a GPU, where a chain may go on past its sums. So a layer norm, with
// the dropout and the residual sum before it, is one kernel.
#pragma once

#include "training_ops/passes/passes.h"

namespace ortt {

// A chain is a kFusedElementwise node with one more attribute: its "shape" with 1 on the axes that
// its totals reduce. Each place in that kept shape is a result, and has terms along the other axes.
// The body's values have either shape, or one that broadcasts to them.
inline constexpr const char* kKeptShape = "kept";

// A total over many terms is computed in pieces. An ortt::SumToShape or an ortt::Moments with this
// attribute gives a result for each piece, along a new first axis, and a later chain joins them.
inline constexpr const char* kPieceSize = "piece_size";
// It takes the pieces' sums, or their means and variances. For those, the attributes "terms" and
// "joined_size" give the number of terms in all and in a piece.
inline constexpr const char* kJoinPieces = "internal::JoinPieces";

inline bool IsJoin(const Node& node) { return node.op == kJoinPieces; }
inline bool IsTotal(const Node& node) {
  return node.op == "ortt::SumToShape" || node.op == "ortt::Moments" || IsJoin(node);
}

// How many of a result's terms form a piece. Both shapes have the same rank.
int64_t PieceSize(const Dims& shape, const Dims& kept);

// Moves each node that the device `can_chain` into a chain, alone if need be.
void FuseChains(Graph& graph, const Registry& registry, const DeviceTraits& device);

}  // namespace ortt
