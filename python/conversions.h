// Converts values between Python and C++: containers, bytes, and NumPy arrays. Arrays are copied.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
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

// Like nanobind::cast, but its error names the argument as `what`.
template <typename T>
T Converted(nanobind::handle value, std::string_view what) {
  T result{};
  if (nanobind::try_cast(value, result)) return result;
  throw std::runtime_error(std::string(what) + " cannot be " + nanobind::repr(value).c_str());
}

// None is the absent tensor.
v1::Tensor FromArray(nanobind::handle array);
nanobind::object ToArray(const v1::Tensor& tensor);

// A reference that any thread may drop, with or without the GIL.
std::shared_ptr<PyObject> Share(nanobind::object object);

}  // namespace ortt::python

// nanobind's own caster refuses bytes objects, and ONNX gives the text of an attribute as bytes.
template <>
struct nanobind::detail::type_caster<std::string> {
  NB_TYPE_CASTER(std::string, const_name("str"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    const object encoded =
        isinstance<bytes>(source) ? borrow(source) : steal(PyUnicode_AsUTF8String(source.ptr()));
    if (!encoded) return PyErr_Clear(), false;
    value = ortt::python::Contents(borrow<bytes>(encoded));
    return true;
  }

  static handle from_cpp(const std::string& text, rv_policy, cleanup_list*) noexcept {
    return PyUnicode_FromStringAndSize(text.data(), std::ssize(text));
  }
};

// For results only. A caster cannot throw, and FromArray must say what is wrong with an argument.
template <>
struct nanobind::detail::type_caster<ortt::v1::Tensor> {
  NB_TYPE_CASTER(ortt::v1::Tensor, const_name("numpy.ndarray"))

  static handle from_cpp(const ortt::v1::Tensor& tensor, rv_policy, cleanup_list*) noexcept {
    if (PyErr_Occurred()) return {};  // Its key in a map could not be converted.
    try {
      return ortt::python::ToArray(tensor).release();
    } catch (python_error& error) {
      error.restore();
      return {};
    }
  }
};
