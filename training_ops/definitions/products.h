// What planning may add to a MatMul node.
#pragma once

namespace ortt {

// An attribute: which input is a gradient. A kernel may skip its rows of zeros, although they would
// give NaN where the other input is not finite.
inline constexpr const char* kGradientInput = "gradient_input";

}  // namespace ortt
