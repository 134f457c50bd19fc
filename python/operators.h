// Binds what lets Python run single models on plain memory, and write gradient rules.
#pragma once

#include <pybind11/pybind11.h>

namespace ortt::python {

void BindOperators(pybind11::module_& module);

}  // namespace ortt::python
