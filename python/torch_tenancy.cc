#include "python/torch_tenancy.h"

#include <atomic>

#include "python/conversions.h"
#include "python/dlpack.h"

namespace nb = nanobind;

namespace ortt::python {
namespace {

std::atomic<bool> allows_tf32 = false;

// A block's deleter.
struct StorageHolder {
  void operator()(void*) { storage.reset(); }

  std::shared_ptr<PyObject> storage;
  std::byte* start;
  std::shared_ptr<PyObject> view;
};

}  // namespace

TorchTenancy::TorchTenancy(int ordinal, nb::callable allocate, nb::callable view)
    : ordinal_(ordinal),
      torch_(&TorchExchange()),
      allocate_(Share(std::move(allocate))),
      view_(Share(std::move(view))) {}

std::shared_ptr<void> TorchTenancy::Allocate(int64_t bytes) const {
  const nb::gil_scoped_acquire gil;
  return HoldStorage(nb::handle(allocate_.get())(bytes), view_);
}

void* TorchTenancy::Stream() const {
  void* stream = nullptr;
  if (torch_->current_work_stream(kDLCUDA, ordinal_, &stream) == 0) return stream;
  const nb::gil_scoped_acquire gil;
  throw nb::python_error();
}

bool TorchTenancy::AllowsTf32() const { return allows_tf32; }

void AllowTf32(bool allows) { allows_tf32 = allows; }

std::shared_ptr<void> HoldStorage(nb::handle storage_and_address, std::shared_ptr<PyObject> view) {
  auto [storage, address] = nb::cast<std::pair<nb::object, uintptr_t>>(storage_and_address);
  auto* const start = reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  return {start, StorageHolder{Share(std::move(storage)), start, std::move(view)}};
}

nb::object AsViewOfStorage(const Tensor& tensor) {
  const auto* holder = std::get_deleter<StorageHolder>(tensor.storage());
  if (!holder) return {};
  const int64_t bytes = static_cast<std::byte*>(tensor.storage().get()) - holder->start;
  const int64_t offset = bytes / SizeOf(tensor.dtype());
  return nb::handle(holder->view.get())(nb::handle(holder->storage.get()),
                                        static_cast<int>(tensor.dtype()), offset, tensor.shape(),
                                        tensor.layout().strides);
}

}  // namespace ortt::python
