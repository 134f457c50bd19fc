// Binds the choice of providers.
#pragma once

#include <nanobind/nanobind.h>

#include "api/environment.h"

namespace ortt::python {

void BindDevices(nanobind::module_& module, nanobind::class_<Environment>& environment);

}  // namespace ortt::python
