// The bounds past which a file is refused. Each is far above what real models need.
#pragma once

#include <cstdint>

namespace ortt::limits {

// The rank of any tensor, intermediates included.
inline constexpr int64_t kAxes = 64;

// The depth of nested subgraphs and of nested function calls, which bounds our recursion.
inline constexpr int64_t kNesting = 32;

// The nodes in a model with its functions inlined, and in each graph that is made from it.
inline constexpr int64_t kNodes = 2'000'000;

// The size of a model with its functions inlined, not counting its initializers.
inline constexpr int64_t kInlinedBytes = int64_t{1} << 31;

// The attributes of one node.
inline constexpr int64_t kAttributes = 1000;

// The elements of an input that planning reads, such as a shape or the sizes of a Split.
inline constexpr int64_t kSizes = 1'000'000;

// The total unpacked size of the compressed arrays in one file.
inline constexpr int64_t kUnpackedBytes = int64_t{1} << 33;

}  // namespace ortt::limits
