// The choice of providers, and the CUDA provider that works on torch's streams and memory.
#pragma once

#include <nanobind/nanobind.h>

#include "api/environment.h"

namespace ortt::python {

void BindDevices(nanobind::module_& module, nanobind::class_<Environment>& environment);

}  // namespace ortt::python
