#include "python/python_callbacks.h"

#include "python/conversions.h"

namespace nb = nanobind;

namespace ortt::python {

Tensors PythonCallbacks::Forward(int64_t call_id, std::span<const Tensor> inputs) {
  const nb::gil_scoped_acquire gil;
  const nb::object result = forward_(call_id, crossing_.GiveAll(inputs));
  Tensors outputs = crossing_.TakeAll(result[1]);
  outputs.insert(outputs.begin(), Wrap(result[0]));
  return outputs;
}

Tensors PythonCallbacks::Backward(const Tensor& context, std::span<const Tensor> gradients) {
  const nb::gil_scoped_acquire gil;
  return crossing_.TakeAll(Unwrap(context)(crossing_.GiveAll(gradients)));
}

Tensor Wrap(nb::object object) { return Tensor::Opaque(Share(std::move(object))); }

nb::object Unwrap(const Tensor& opaque) {
  ORTT_CHECK(opaque && opaque.dtype() == DType::kOpaque, "expected a host node's context");
  return nb::borrow<nb::object>(opaque.data<PyObject>());
}

}  // namespace ortt::python
