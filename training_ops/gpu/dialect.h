// The language of the generated kernels: what CUDA C and OpenCL C have in common.
//
// Each driver defines these for its own compiler:
//   KERNEL, FUNCTION      start a kernel and a helper
//   GLOBAL, LOCAL         qualify a pointer to device memory and an array that a work-group shares
//   PARAMETER, ADDRESS    declare a kernel's parameter that is an address, and read it
//   GROUP, LANE, BARRIER  the work-group's number, the thread's within it, and their meeting point
#pragma once

#include <string>
#include <string_view>

#include "core/base/dtype.h"

namespace ortt::gpu {

// The types and helpers that every kernel may use.
std::string Prelude(int64_t lanes);

// A bool is stored as a byte, and a half type as its 16 bits.
std::string_view TypeName(DType dtype);

// The unsigned type of the same width, for kernels that only move elements.
DType BitsOf(DType dtype);

}  // namespace ortt::gpu
