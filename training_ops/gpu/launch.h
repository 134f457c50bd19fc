// Builds a kernel's source and its arguments together. Sizes are passed as arguments, so one source
// serves many shapes. No text from a model, such as a name, ever enters the source.
#pragma once

#include "training_ops/gpu/job.h"

namespace ortt::gpu {

// In a kernel's body, `I` is the signed type for sizes and offsets. It has 32 bits if they all fit,
// and otherwise 64.
class Launch {
 public:
  Launch(KernelCache& cache, std::string title) : cache_(&cache), job_{std::move(title)} {}

  // Each of these declares a name for the body: a type, a macro, a pointer, a size of type `I`, or
  // a scalar of any other type.
  Launch& Type(const std::string& name, DType dtype);
  Launch& Define(const std::string& macro, const std::string& text);
  Launch& Pointer(const std::string& name, const Operand& operand);
  Launch& Size(const std::string& name, int64_t size);
  Launch& Number(const std::string& name, const Tensor& scalar);

  // A size for DIVIDE(x, name) and REMAINDER(x, name), which multiply instead. x is not negative.
  Launch& Divisor(const std::string& name, int64_t size);
  // A pointer for GET(name, index) and SET(name, index, value), which convert a half type from and
  // to float32.
  Launch& Floats(const std::string& name, const Operand& operand);
  // The same, and for VECTOR(name, index), a struct whose array `at` has the `width` elements from
  // that index on. The index is a multiple of the width.
  Launch& Vectors(const std::string& name, const Operand& operand, int64_t width);

  // Lets the body call FAIL(value), after which the plan's run throws `error(value)`. The kernel
  // and those after it still run, so it must keep bad data from doing harm.
  Launch& MayFail(KernelContext& context, CheckError error);

  // Declares that the first two pointers are the source and the target of a copy.
  Launch& AsCopy();

  // Runs the body in one thread for each `i` below `count`.
  Kernel ForEach(int64_t count, const std::string& body);
  // Runs the body in whole work-groups. It must be correct for any LANES that is a power of two, up
  // to kLanes.
  Kernel ForGroups(const Grid& grid, const std::string& body);

  KernelCache& cache() const { return *cache_; }

 private:
  KernelCache* cache_;
  Job job_;  // Its sizes have no type yet, since their width is chosen last.
  std::string opening_, closing_;
  int64_t largest_ = 0;
};

// How many elements a lane should take at once from a contiguous run of `size`.
int64_t VectorWidth(DType dtype, int64_t size);

// The type in which kernels compute on values of `dtype`.
inline DType Working(DType dtype) { return IsHalf(dtype) ? DType::kFloat32 : dtype; }

}  // namespace ortt::gpu
