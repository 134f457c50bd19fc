// Which keys of an attention matter to its queries, for its demand rule.
#pragma once

#include "training_ops/cpu/items.h"

namespace ortt::cpu {

// An added mask hides a key with the type's lowest number or -infinity. A query whose keys are all
// hidden in this way gives them equal weights, and so needs them all.
inline constexpr float kHiddenBias = -1e38, kVisibleBias = -1e30;

// The order of [batch, heads, rows, width] that has each position's heads together.
inline Dims ByPosition() { return {0, 2, 1, 3}; }

// For ortt::Attention, once its layouts are chosen. An item is a position in a sequence, with all
// its heads. Sets a demand rule that asks only for the keys and values that the needed queries see.
std::shared_ptr<const Items> DeclareQueries(KernelContext& context);

}  // namespace ortt::cpu
