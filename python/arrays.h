// Lets bound functions take and return NumPy arrays for the public Tensor. Each crossing copies.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "core/tensor/dense.h"
#include "ortt/tensor.h"

template <>
struct pybind11::detail::type_caster<ortt::v1::Tensor> {
  PYBIND11_TYPE_CASTER(ortt::v1::Tensor, const_name("numpy.ndarray"));

  bool load(handle source, bool /*convert*/) {  // NOLINT(readability-identifier-naming)
    if (source.is_none()) return true;
    const module_ numpy = module_::import("numpy");
    array given = numpy.attr("asarray")(source);
    given = numpy.attr("asarray")(given, given.dtype().attr("newbyteorder")("="), "C");
    const ortt::DType type = ortt::DTypeNamed(str(given.dtype().attr("name")).cast<std::string>());
    value = {static_cast<ortt::v1::DType>(type),
             {given.shape(), given.shape() + given.ndim()},
             {static_cast<const std::byte*>(given.data()), static_cast<size_t>(given.nbytes())}};
    return true;
  }

  // NOLINTNEXTLINE(readability-identifier-naming)
  static handle cast(const ortt::v1::Tensor& tensor, return_value_policy, handle /*parent*/) {
    if (!tensor) return none().release();
    const dtype type(std::string(Name(static_cast<ortt::DType>(tensor.dtype()))));
    return array(type, tensor.shape(), tensor.bytes().data()).release();
  }
};
