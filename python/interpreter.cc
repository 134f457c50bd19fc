#include "python/interpreter.h"

namespace py = pybind11;

namespace ortt::python {

Tensors PythonInterpreter::Forward(int64_t call_id, std::span<const Tensor> inputs) {
  const py::gil_scoped_acquire gil;
  const py::tuple result = forward_(call_id, crossing_.GiveAll(inputs));
  Tensors outputs = crossing_.TakeAll(result[1]);
  outputs.insert(outputs.begin(), Wrap(result[0]));
  return outputs;
}

Tensors PythonInterpreter::Backward(const Tensor& context, std::span<const Tensor> gradients) {
  const py::gil_scoped_acquire gil;
  return crossing_.TakeAll(Unwrap(context)(crossing_.GiveAll(gradients)));
}

Tensor Wrap(py::object object) {
  return Tensor::Opaque({object.release().ptr(), [](void* held) {
                           const py::gil_scoped_acquire gil;
                           Py_DECREF(static_cast<PyObject*>(held));
                         }});
}

py::object Unwrap(const Tensor& opaque) {
  ORTT_CHECK(opaque && opaque.dtype() == DType::kOpaque, "expected a host node's context");
  return py::reinterpret_borrow<py::object>(opaque.data<PyObject>());
}

}  // namespace ortt::python
