// Runs torch's kernels as steps of a plan.
#pragma once

#include <nanobind/nanobind.h>

#include "api/environment.h"

namespace ortt::python {

// `lend(name, settings, layouts)` is given each result's shape and strides. It returns a function
// from input tensors to a storage and its address for each result. `view` is as for TorchTenancy.
Environment BorrowingFromTorch(const Environment& environment, nanobind::callable lend,
                               nanobind::callable view);

}  // namespace ortt::python
