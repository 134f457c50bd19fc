// The driver for CUDA: the driver API, NVRTC and cuBLAS.
#pragma once

#include "training_ops/gpu/driver.h"
#include "training_ops/gpu/gpu_provider.h"

namespace ortt::gpu {

// With no `tenancy`, it uses the default stream and memory of its own, and never TF32. Throws an
// error of the kind kUnsupported that says what is missing.
std::shared_ptr<Driver> OpenCuda(int ordinal, std::shared_ptr<const Tenancy> tenancy);

}  // namespace ortt::gpu
