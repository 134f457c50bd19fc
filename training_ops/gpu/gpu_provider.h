// The GPU provider: one set of generated kernels, over a driver for CUDA or for OpenCL.
#pragma once

#include "core/runtime/provider.h"

namespace ortt {
namespace gpu {

// How the provider shares a CUDA device with the framework that calls it: the framework supplies
// the memory, the stream and the TF32 setting.
class Tenancy {
 public:
  virtual ~Tenancy() = default;

  // Both refer to the calling thread's current stream.
  virtual std::shared_ptr<void> Allocate(int64_t bytes) const = 0;
  virtual void* Stream() const = 0;

  virtual bool AllowsTf32() const = 0;
};

}  // namespace gpu

// Returns the process-wide provider named "cuda" or "opencl", which owns its memory pool and its
// compiled kernels. If the device is unavailable, this function and the next throw a kUnsupported
// error that says what is missing. Only "cuda" has TF32, for which there is a second provider.
std::shared_ptr<const Provider> SharedGpuProvider(const std::string& name,
                                                  bool allows_tf32 = false);
std::shared_ptr<const Provider> MakeCudaProvider(int ordinal,
                                                 std::shared_ptr<const gpu::Tenancy> tenancy);

// Whether a GPU has a kernel for any form of the operator. This needs no device.
bool HasGpuKernel(const std::string& op);

// The source of each kernel that a GPU provider has needed so far, in its dialect.
std::vector<std::string> GeneratedKernels(const Provider& provider);

}  // namespace ortt
