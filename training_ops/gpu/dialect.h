// The language of the generated kernels: what CUDA C and OpenCL C have in common.
//
// Each driver defines these for its own compiler:
//   KERNEL, FUNCTION      start a kernel and a helper
//   GLOBAL, LOCAL         qualify a pointer to device memory and an array that a work-group shares
//   PARAMETER, ADDRESS    declare a kernel's parameter that is an address, and read it
//   GROUP_IN_LAUNCH, LANE the work-group's number, and the thread's within it
//   BARRIER               waits for the group, and its writes to local memory
//   GLOBAL_BARRIER        the same for its writes to device memory
//   UNROLL                precedes a loop over an array that should stay in registers
//   COMBINE_TEAM(value, COMBINE, shared, step)
//       Reduces `value` across a team, and gives every member the result. The team is `along` lanes
//       that are `step` apart, and this lane is number `member`. Every lane of the group runs it.
//
// A kernel's body uses GROUP, which counts from 0 even in a launch that it shares with others.
#pragma once

#include <string>
#include <string_view>

#include "core/base/dtype.h"

namespace ortt::gpu {

// The most that a lane reads or writes with one instruction.
inline constexpr int64_t kVectorBytes = 16;

// The types and helpers that every kernel may use.
std::string Prelude(int64_t lanes);

// A bool is stored as a byte, and a half type as its 16 bits.
std::string_view TypeName(DType dtype);

// The unsigned type of the same width, for kernels that only move elements.
DType BitsOf(DType dtype);

}  // namespace ortt::gpu
