// The driver for CUDA: the driver API, NVRTC and cuBLAS.
#pragma once

#include "training_ops/gpu/driver.h"
#include "training_ops/gpu/gpu_provider.h"

namespace ortt::gpu {

// Without a tenancy, the driver uses the first device's default stream and allocates its own
// memory. If CUDA is unavailable, both throw a kUnsupported error that says what is missing.
std::shared_ptr<Driver> OpenCuda(bool allows_tf32);
std::shared_ptr<Driver> OpenCuda(int ordinal, std::shared_ptr<const Tenancy> tenancy);

}  // namespace ortt::gpu
