// The operator and the attribute that planning may give a MatMul node.
#pragma once

namespace ortt {

// A MatMul with a float32 result. Its operands may be of a half type, and it may have a third
// input, a row that is added to each row of the result.
inline constexpr const char* kFusedMatMul = "internal::FusedMatMul";

// An attribute: which input is a gradient. A kernel may skip its rows of zeros, although they would
// give NaN where the other input is not finite.
inline constexpr const char* kGradientInput = "gradient_input";

}  // namespace ortt
