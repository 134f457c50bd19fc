// Prints element-wise operators as source code. Results match the CPU's loops, even for bad input.
#pragma once

#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace ortt::gpu {

// The expression for an operator, given the types of its last input and its result, or an empty
// string if it is not supported. `inputs` are names of variables. Integer division by zero gives 0.
std::string Expression(const std::string& op, const Attributes& attributes, DType input,
                       DType output, std::vector<std::string> inputs);

// The same for a node, where the variable of each value is `v` and its id.
std::string ExpressionOf(const Graph& graph, const Node& node);

// The expression that combines the macro arguments `a` and `b`. `op` is Add, Mul, Max or Min.
inline std::string Combination(const std::string& op, DType dtype) {
  return Expression(op, {}, dtype, dtype, {"(a)", "(b)"});
}

}  // namespace ortt::gpu
