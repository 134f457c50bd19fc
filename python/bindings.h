// The parts of the extension module. Each is bound in the file of its name.
#pragma once

#include <nanobind/nanobind.h>

#include "api/environment.h"

namespace ortt::python {

void BindDevices(nanobind::module_& module, nanobind::class_<Environment>& environment);
void BindGuards(nanobind::module_& module);
void BindOperators(nanobind::module_& module);
void BindProgram(nanobind::module_& module);
void BindTraining(nanobind::module_& module);

}  // namespace ortt::python
