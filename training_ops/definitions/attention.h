// The inputs of ortt::Attention, and the three that ortt::AttentionGrad adds.
#pragma once

namespace ortt::attention {

enum Input { kQuery, kKey, kValue, kScale, kRatio, kMask, kSeed, kResult, kStatistics, kGradient };

}  // namespace ortt::attention
