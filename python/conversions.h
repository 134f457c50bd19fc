// Converts values between Python and C++: containers, bytes, and NumPy arrays. Arrays are copied.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "ortt/tensor.h"

namespace ortt::python {

inline std::string_view Contents(const nanobind::bytes& bytes) {
  return {bytes.c_str(), bytes.size()};
}
inline nanobind::bytes AsBytes(std::string_view contents) {
  return nanobind::bytes(contents.data(), contents.size());
}

// None is the absent tensor.
v1::Tensor FromArray(nanobind::handle array);
nanobind::object ToArray(const v1::Tensor& tensor);

// A reference that any thread may drop.
std::shared_ptr<PyObject> Share(nanobind::object object);

}  // namespace ortt::python

// For results only. A caster cannot throw, and FromArray must say what is wrong with an argument.
template <>
struct nanobind::detail::type_caster<ortt::v1::Tensor> {
  NB_TYPE_CASTER(ortt::v1::Tensor, const_name("numpy.ndarray"))

  static handle from_cpp(const ortt::v1::Tensor& tensor, rv_policy, cleanup_list*) noexcept {
    try {
      return ortt::python::ToArray(tensor).release();
    } catch (python_error& error) {
      error.restore();
      return {};
    }
  }
};
