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
  // `exchange` holds torch's table of DLPack functions, which gives the current stream without
  // needing the GIL. `allocate(bytes)` returns a storage and its address.
  TorchTenancy(int ordinal, const nanobind::capsule& exchange, nanobind::callable allocate);

  std::shared_ptr<void> Allocate(int64_t bytes) const override;
  void* Stream() const override;
  bool AllowsTf32() const override;

 private:
  int ordinal_;
  const DLPackExchangeAPI* torch_;
  std::shared_ptr<PyObject> allocate_;
};

// Mirrors torch's TF32 setting. Like that setting, it applies to the whole process.
void AllowTf32(bool allows);

// For a tensor in one of those blocks: the storage, and the tensor's element type, offset, shape
// and strides. For any other, an empty object.
nanobind::object AsViewOfStorage(const Tensor& tensor);

}  // namespace ortt::python
