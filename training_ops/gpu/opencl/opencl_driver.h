// The driver for OpenCL 1.2 and later, with CLBlast for products.
#pragma once

#include "training_ops/gpu/driver.h"

namespace ortt::gpu {

// Opens the first GPU, or else the first device of any kind. If the variable ORTT_OPENCL_DEVICE is
// set, only devices whose names contain it are considered. If OpenCL is unavailable, throws a
// kUnsupported error that says what is missing.
std::shared_ptr<Driver> OpenOpenCl();

}  // namespace ortt::gpu
