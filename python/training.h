// Binds the Trainer, Adam, the on-device API and the operators' schemas.
#pragma once

#include <pybind11/pybind11.h>

namespace ortt::python {

void BindTraining(pybind11::module_& module);

}  // namespace ortt::python
