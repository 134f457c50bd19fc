// The callbacks behind host nodes. Each run has one such object, which holds its calls' state.
#pragma once

#include <span>

#include "core/tensor/tensor.h"

namespace ortt {

class HostCallbacks {
 public:
  virtual ~HostCallbacks() = default;

  // Makes the call at `call_id` in its table. Returns an opaque context, and then the
  // call's tensors. An exception passes through the runtime unchanged.
  virtual Tensors Forward(int64_t call_id, std::span<const Tensor> inputs) = 0;

  // Returns a gradient, or an absent tensor, for each tensor argument of the context's call.
  virtual Tensors Backward(const Tensor& context, std::span<const Tensor> gradients) = 0;
};

}  // namespace ortt
