#include "python/conversions.h"

#include <algorithm>

#include "core/tensor/dense.h"

namespace nb = nanobind;

namespace ortt::python {
namespace {

// The memory of a C-contiguous array. It is valid for as long as the array lives.
std::span<std::byte> MemoryOf(nb::handle array) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_SIMPLE) != 0) throw nb::python_error();
  const std::span memory(static_cast<std::byte*>(buffer.buf), buffer.len);
  PyBuffer_Release(&buffer);
  return memory;
}

}  // namespace

v1::Tensor FromArray(nb::handle array) {
  if (array.is_none()) return {};
  const nb::object as_array = nb::module_::import_("numpy").attr("asarray");
  const nb::object given = as_array(array), dtype = given.attr("dtype");
  const DType type = DTypeNamed(nb::cast<std::string>(dtype.attr("name")));
  const nb::object plain = as_array(given, dtype.attr("newbyteorder")("="), "C");
  return {static_cast<v1::DType>(type), nb::cast<v1::Shape>(plain.attr("shape")), MemoryOf(plain)};
}

nb::object ToArray(const v1::Tensor& tensor) {
  if (!tensor) return nb::none();
  const std::string type(Name(static_cast<DType>(tensor.dtype())));
  nb::object array = nb::module_::import_("numpy").attr("empty")(tensor.shape(), type);
  std::ranges::copy(tensor.bytes(), MemoryOf(array).begin());
  return array;
}

std::shared_ptr<PyObject> Share(nb::object object) {
  return {object.release().ptr(), [](PyObject* held) {
            const nb::gil_scoped_acquire gil;
            if (gil) Py_DECREF(held);  // The interpreter may have shut down.
          }};
}

}  // namespace ortt::python
