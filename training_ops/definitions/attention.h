// The inputs of ortt::Attention, and the steps of its plain form.
#pragma once

#include "core/graph/builder.h"

namespace ortt::attention {

// ortt::AttentionGrad adds the last three.
enum Input { kQuery, kKey, kValue, kScale, kRatio, kMask, kSeed, kResult, kStatistics, kGradient };

// Repeats each head of a key or a value, for the heads of `query` that share it.
Value ForEachHead(Value x, Value query);
Value Scores(Value query, Value key, Value scale);
// `mask` may be left out.
Value Masked(Value scores, Value mask);
// Softmax, but zeros for a query that sees no key.
Value Weights(Value scores);

}  // namespace ortt::attention
