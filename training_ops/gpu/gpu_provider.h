// The GPU provider: one set of generated kernels, over a driver for CUDA or for OpenCL.
#pragma once

#include "core/runtime/provider.h"

namespace ortt {
namespace gpu {

// The terms on which the provider shares a CUDA device with the framework that calls it.
class Tenancy {
 public:
  virtual ~Tenancy() = default;

  // Both are for the calling thread's current stream.
  virtual std::shared_ptr<void> Allocate(int64_t bytes) const = 0;
  virtual void* Stream() const = 0;

  virtual bool AllowsTf32() const = 0;
};

}  // namespace gpu

// The process's one provider of this name, "cuda" or "opencl", with its memory and its compiled
// kernels. These throw an error of the kind kUnsupported that says what the machine lacks.
std::shared_ptr<const Provider> SharedGpuProvider(const std::string& name);
std::shared_ptr<const Provider> MakeCudaProvider(int ordinal,
                                                 std::shared_ptr<const gpu::Tenancy> tenancy);

// The source of each kernel that a GPU provider has needed so far, in its dialect.
std::vector<std::string> GeneratedKernels(const Provider& provider);

}  // namespace ortt
