// 3x3 convolutions and their gradients in 4 multiplications for each result, instead of 9.
#pragma once

#include "training_ops/cpu/kernels.h"
#include "training_ops/definitions/window.h"

namespace ortt::cpu {

// Whether it can run this float32 convolution, and is the fastest way to.
bool SuitsWinograd(const Convolution& conv);

// For Conv and for either of its gradients.
Kernel PrepareWinograd(KernelContext& context, const Convolution& conv);

}  // namespace ortt::cpu
