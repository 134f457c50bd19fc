// Tensors cross to and from Python as DLPack capsules, with no copy.
#pragma once

#include <pybind11/pybind11.h>

#include "core/tensor/tensor.h"

namespace ortt::python {

// None is the absent tensor. The capsule is consumed.
Tensor FromCapsule(pybind11::handle capsule);
pybind11::object ToCapsule(const Tensor& tensor);

Tensors FromCapsules(pybind11::handle capsules);
pybind11::list ToCapsules(std::span<const Tensor> tensors);

}  // namespace ortt::python
