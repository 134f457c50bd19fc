// The element-wise primitives for every element type, as plain loops.
#pragma once

#include <string>
#include <vector>

#include "core/graph/attributes.h"
#include "training_ops/simd/tiles.h"

namespace ortt::cpu {

std::vector<std::string> PrimitiveNames();

// The fastest loop for a primitive whose last input and whose result have these types, or null.
TileLoop FindLoop(const std::string& op, const Attributes& attributes, DType input, DType output);

}  // namespace ortt::cpu
