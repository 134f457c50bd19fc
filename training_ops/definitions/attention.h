// The inputs of ortt::Attention, and the steps of its unfused form.
#pragma once

#include "core/graph/builder.h"

namespace ortt::attention {

// ortt::AttentionGrad adds the three from kResult on, and ortt::TorchAttentionGrad the last too.
enum Input {
  kQuery,
  kKey,
  kValue,
  kScale,
  kRatio,
  kMask,
  kSeed,
  kResult,
  kStatistics,
  kGradient,
  kDrawn
};

// A score of this or less has the weight 0 beside any score that float32 can resolve.
inline constexpr double kLargestFill = -1e9;

// An attribute that planning may set: a query that sees no key gets NaN, as from a plain softmax.
// Otherwise it gets zeros.
inline constexpr const char* kHiddenRowsAreNan = "hidden_rows_are_nan";

// Repeats each head of a key or a value, for the heads of `query` that share it.
Value ForEachHead(Value x, Value query);
Value Scores(Value query, Value key, Value scale);
// `mask` may be left out.
Value Masked(Value scores, Value mask);
// Softmax, but zeros for a query that sees no key.
Value Weights(Value scores);

}  // namespace ortt::attention
