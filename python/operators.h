// Binds what lets Python run single models on plain memory, and write gradient rules.
#pragma once

#include <nanobind/nanobind.h>

namespace ortt::python {

void BindOperators(nanobind::module_& module);

}  // namespace ortt::python
