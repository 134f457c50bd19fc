// Tensors cross to and from Python as DLPack capsules.
#pragma once

#include <nanobind/nanobind.h>

#include "api/environment.h"

namespace ortt::python {

// Passes tensors between the runtime and the caller, whose tensors are on the host or on one CUDA
// device. It copies only the results that are on another device than the caller's.
class Crossing {
 public:
  Crossing() = default;
  explicit Crossing(const Environment& environment)
      : memory_(environment.callers_device ? environment.memory() : nullptr),
        ordinal_(environment.callers_device.value_or(0)) {}

  // None is the absent tensor. The capsule is consumed.
  Tensor Take(nanobind::handle capsule) const;
  Tensors TakeAll(nanobind::handle capsules) const;

  // Returns a capsule, or the result of AsViewOfStorage if torch allocated the memory.
  nanobind::object Give(const Tensor& tensor);
  nanobind::list GiveAll(std::span<const Tensor> tensors);

  int copies() const { return copies_; }

 private:
  DeviceMemory* memory_ = nullptr;
  int ordinal_ = 0;
  int copies_ = 0;
};

}  // namespace ortt::python
