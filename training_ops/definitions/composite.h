// Operators that are no more than a formula over others, from which their gradients follow.
#pragma once

#include "training_ops/definitions/formulas.h"

namespace ortt {

// An operator that is replaced before differentiation, so its formula may not look at shapes. The
// formula sees half-precision inputs as float32, and its results are rounded once.
OpDef Expansion(std::string name, Decomposition formula);

// An operator whose formula looks at shapes. It stays whole until planning, as its gradient does.
OpDef Composite(std::string name, Decomposition formula, std::vector<int> size_inputs = {});

// A Composite that is jointly linear in its float inputs, so backward needs only their shapes.
OpDef LinearComposite(std::string name, Decomposition formula, std::vector<int> size_inputs = {});

// The gradient rule that differentiates an operator's `lower`.
Values ThroughLowering(const Backward& g);

// For OpDef::portable_gradient, where each result is a copy of an element of the first input.
Value GradientOfCopies(Call call, Value dy, int64_t input);

}  // namespace ortt
