// The driver for CUDA: the driver API, NVRTC and cuBLAS.
#pragma once

#include "training_ops/gpu/driver.h"
#include "training_ops/gpu/gpu_provider.h"

namespace ortt::gpu {

// If `tenancy` is null, the driver uses the default stream, allocates its own memory, and never
// uses TF32. If CUDA is unavailable, throws a kUnsupported error that says what is missing.
std::shared_ptr<Driver> OpenCuda(int ordinal, std::shared_ptr<const Tenancy> tenancy);

}  // namespace ortt::gpu
