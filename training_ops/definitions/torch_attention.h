// Attention for torch's fused kernels, which have their own statistics and their own random
// streams.
#pragma once

#include "training_ops/definitions/attention.h"

namespace ortt::attention {

inline constexpr const char* kInTorch = "ortt::TorchAttention";
inline constexpr const char* kGradInTorch = "ortt::TorchAttentionGrad";

// The first of the call's "kernels" that takes its sizes, or "" if none does. Forward, a repetition
// of forward and backward must all get the same kernel, since each kernel draws its own dropout
// mask. So the answer follows from the attributes and the shapes alone.
std::string TorchKernelFor(const Call& call);

}  // namespace ortt::attention
