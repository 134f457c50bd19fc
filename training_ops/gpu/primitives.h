// The element-wise primitives as source. They give what the CPU's loops give, on bad input too.
#pragma once

#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace ortt::gpu {

// An expression for a primitive whose last input and whose result have these types; empty if there
// is none. `inputs` are variables. An integer division by zero gives zero.
std::string Expression(const std::string& op, const Attributes& attributes, DType input,
                       DType output, std::vector<std::string> inputs);

// The same for two variables of one type, and one of "Add", "Mul", "Max" and "Min".
inline std::string Combination(const std::string& op, DType dtype) {
  return Expression(op, {}, dtype, dtype, {"(a)", "(b)"});
}

}  // namespace ortt::gpu
