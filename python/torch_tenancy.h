// Lets the CUDA provider work on torch's streams, in memory that torch owns.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include "training_ops/gpu/gpu_provider.h"

namespace ortt::python {

// Each block is one of torch's storages, so that a tensor over it is like any other to torch's
// allocator: `record_stream` ignores memory that it meets under a foreign deleter.
class TorchTenancy final : public gpu::Tenancy {
 public:
  // `exchange` holds torch's table of DLPack functions, which tells the current stream with no need
  // of the GIL. `allocate(bytes)` returns a storage and its address.
  TorchTenancy(int ordinal, const nanobind::capsule& exchange, nanobind::callable allocate);

  std::shared_ptr<void> Allocate(int64_t bytes) const override;
  void* Stream() const override;
  bool AllowsTf32() const override;

 private:
  int ordinal_;
  const DLPackExchangeAPI* torch_;
  std::shared_ptr<PyObject> allocate_;
};

// It follows torch's setting, which is the process's too.
void AllowTf32(bool allows);

// For a tensor in one of those blocks: the storage, and the tensor's element type, offset, shape
// and strides. For any other, an empty object.
nanobind::object AsViewOfStorage(const Tensor& tensor);

}  // namespace ortt::python
