// The choice of providers, and the CUDA provider that works on torch's streams and memory.
#pragma once

#include <pybind11/pybind11.h>

#include "api/environment.h"

namespace ortt::python {

void BindDevices(pybind11::module_& module, pybind11::class_<Environment>& environment);

}  // namespace ortt::python
