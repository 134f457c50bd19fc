// The bindings with which Python runs a model on plain bytes, and writes gradient rules.
#pragma once

#include <nanobind/nanobind.h>

namespace ortt::python {

void BindOperators(nanobind::module_& module);

}  // namespace ortt::python
