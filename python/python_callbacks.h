// What host nodes call when the caller is Python.
#pragma once

#include <nanobind/nanobind.h>

#include "python/dlpack.h"
#include "training_ops/host/host_callbacks.h"

namespace ortt::python {

// It takes the GIL for each call.
class PythonCallbacks final : public HostCallbacks {
 public:
  // `forward(call_id, capsules)` returns a context and a list of capsules. The context is itself
  // called for backward, from a list of capsules to another. The caller keeps `forward` alive.
  PythonCallbacks(nanobind::handle forward, Crossing& crossing)
      : forward_(forward), crossing_(crossing) {}

  Tensors Forward(int64_t call_id, std::span<const Tensor> inputs) override;
  Tensors Backward(const Tensor& context, std::span<const Tensor> gradients) override;

 private:
  nanobind::handle forward_;
  Crossing& crossing_;
};

// A Python object as an opaque tensor, which any thread may drop; and the object in such a tensor.
Tensor Wrap(nanobind::object object);
nanobind::object Unwrap(const Tensor& opaque);

}  // namespace ortt::python
