// The bounds past which a file is refused. Each is far above what real models need.
#pragma once

#include <cstdint>

namespace ortt::limits {

// Of any tensor, those between two nodes included.
inline constexpr int64_t kAxes = 64;

// Of bodies inside bodies, and of functions that call functions. Only this depth is recursed into.
inline constexpr int64_t kNesting = 32;

// In a model with its functions inlined, and in each graph that is made from it.
inline constexpr int64_t kNodes = 2'000'000;

// Of a model with its functions inlined, less its initializers.
inline constexpr int64_t kInlinedBytes = int64_t{1} << 31;

// Of one node.
inline constexpr int64_t kAttributes = 1000;

// The numbers in an input that planning reads, such as a shape or the sizes of a Split.
inline constexpr int64_t kSizes = 1'000'000;

// What the compressed arrays of one file unpack to.
inline constexpr int64_t kUnpackedBytes = int64_t{1} << 33;

}  // namespace ortt::limits
