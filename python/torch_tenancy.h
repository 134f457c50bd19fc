// Lets the CUDA provider work on torch's streams, in memory that torch owns.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include "training_ops/gpu/gpu_provider.h"

namespace ortt::python {

// Each block is a storage that torch allocated, so torch's allocator treats our results like its
// own tensors. DLPack would not do: `record_stream` ignores memory that has a foreign deleter.
class TorchTenancy final : public gpu::Tenancy {
 public:
  // `allocate(bytes)` returns a storage and its address. `view(storage, element type, offset,
  // shape, strides)` returns a tensor.
  TorchTenancy(int ordinal, nanobind::callable allocate, nanobind::callable view);

  std::shared_ptr<void> Allocate(int64_t bytes) const override;
  void* Stream() const override;
  bool AllowsTf32() const override;

 private:
  int ordinal_;
  const DLPackExchangeAPI* torch_;  // It gives the current stream without needing the GIL.
  std::shared_ptr<PyObject> allocate_, view_;
};

// Mirrors torch's TF32 setting. Like that setting, it applies to the whole process.
void AllowTf32(bool allows);

// A block that keeps a storage alive.
std::shared_ptr<void> HoldStorage(nanobind::handle storage_and_address,
                                  std::shared_ptr<PyObject> view);

// For a tensor in one of those blocks, a torch tensor over its storage. For any other, an empty
// object.
nanobind::object AsViewOfStorage(const Tensor& tensor);

}  // namespace ortt::python
