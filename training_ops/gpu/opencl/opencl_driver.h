// The driver for OpenCL 1.2 and later, with CLBlast for products.
#pragma once

#include "training_ops/gpu/driver.h"

namespace ortt::gpu {

// The first GPU, or else the first device. The variable ORTT_OPENCL_DEVICE narrows the choice to
// those whose names contain it. Throws an error of the kind kUnsupported that says what is missing.
std::shared_ptr<Driver> OpenOpenCl();

}  // namespace ortt::gpu
