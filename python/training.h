// Binds the Trainer, Adam, the on-device API and the operators' schemas.
#pragma once

#include <nanobind/nanobind.h>

namespace ortt::python {

void BindTraining(nanobind::module_& module);

}  // namespace ortt::python
