// Runs without the GIL, which Ctrl-C can stop.
#pragma once

#include <pybind11/pybind11.h>

#include "core/runtime/interrupts.h"

namespace ortt::python {

class WithoutGil {
 private:
  static void CheckSignals() {
    const pybind11::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
  }

  pybind11::gil_scoped_release no_gil_;
  Interruptible interruptible_{CheckSignals};
};

}  // namespace ortt::python
