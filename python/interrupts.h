// Releases the GIL for a run, while still letting Ctrl-C interrupt it.
#pragma once

#include <nanobind/nanobind.h>

#include "core/runtime/interrupts.h"

namespace ortt::python {

class WithoutGil {
 private:
  static void CheckSignals() {
    const nanobind::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
  }

  nanobind::gil_scoped_release no_gil_;
  Interruptible interruptible_{CheckSignals};
};

}  // namespace ortt::python
