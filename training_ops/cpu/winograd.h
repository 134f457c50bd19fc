// Winograd's method: 3x3 convolutions and their gradients with 4 or 2.25 multiplications for each
// result instead of 9.
#pragma once

#include "training_ops/cpu/kernels.h"
#include "training_ops/definitions/window.h"

namespace ortt::cpu {

// Whether Winograd's method supports this float32 convolution and is the fastest choice for it.
bool SuitsWinograd(const Convolution& conv);

// For Conv and for either of its gradients.
Kernel PrepareWinograd(KernelContext& context, const Convolution& conv);

}  // namespace ortt::cpu
