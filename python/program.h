// Binds TrainingStep for a caller whose tensors and autograd engine are torch's.
#pragma once

#include <nanobind/nanobind.h>

namespace ortt::python {

void BindProgram(nanobind::module_& module);

}  // namespace ortt::python
