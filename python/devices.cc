#include "python/devices.h"

#include <dlpack/dlpack.h>

#include <atomic>

#include "python/conversions.h"
#include "training_ops/gpu/cuda/compiler.h"
#include "training_ops/gpu/dialect.h"
#include "training_ops/gpu/gpu_provider.h"

namespace nb = nanobind;

namespace ortt::python {
namespace {

// It follows torch's setting, which is the process's too.
std::atomic<bool> allows_tf32 = false;

// DLPack's table of C functions reaches torch's allocator and streams, with no need of the GIL.
class TorchTenancy final : public gpu::Tenancy {
 public:
  TorchTenancy(const DLPackExchangeAPI& torch, int ordinal) : torch_(torch), ordinal_(ordinal) {}

  std::shared_ptr<void> Allocate(int64_t bytes) const override {
    DLTensor prototype = {
        .device = {kDLCUDA, ordinal_}, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &bytes};
    DLManagedTensorVersioned* block = nullptr;
    std::string failure;
    const auto note = [](void* text, const char*, const char* message) {
      *static_cast<std::string*>(text) = message;
    };
    if (torch_.managed_tensor_allocator(&prototype, &block, &failure, note) != 0) {
      throw OutOfMemory(failure);
    }
    return {static_cast<std::byte*>(block->dl_tensor.data) + block->dl_tensor.byte_offset,
            [block](void*) { block->deleter(block); }};
  }

  void* Stream() const override {
    void* stream = nullptr;
    if (torch_.current_work_stream(kDLCUDA, ordinal_, &stream) == 0) return stream;
    const nb::gil_scoped_acquire gil;
    throw nb::python_error();
  }

  bool AllowsTf32() const override { return allows_tf32; }

 private:
  const DLPackExchangeAPI& torch_;
  int ordinal_;
};

Environment OnCudaTensors(const Environment& environment, int ordinal,
                          const nb::capsule& exchange) {
  const auto* torch = static_cast<const DLPackExchangeAPI*>(exchange.data());
  if (torch->header.version.major != DLPACK_MAJOR_VERSION) {
    Fail<ErrorKind::kUnsupported>("this torch has version {} of DLPack",
                                  torch->header.version.major);
  }
  // Never destroyed, since torch may be gone by then. The GIL guards it.
  static auto* const providers = new std::map<int, std::shared_ptr<const Provider>>();
  std::shared_ptr<const Provider>& provider = (*providers)[ordinal];
  if (!provider)
    provider = MakeCudaProvider(ordinal, std::make_shared<TorchTenancy>(*torch, ordinal));
  Environment result = environment.With(provider);
  result.callers_device = ordinal;
  return result;
}

}  // namespace

void BindDevices(nb::module_& module, nb::class_<Environment>& environment) {
  environment.def("on", &Environment::On).def("on_cuda_tensors", OnCudaTensors);
  environment.def("generated_kernels", [](const Environment& self) {
    return GeneratedKernels(PlanningProvider(self.providers));
  });
  module.def("compile_for_cuda", [](const std::string& kernels, int capability) {
    return AsBytes(gpu::CudaCompiler().Compile(std::string(gpu::Prelude()) + kernels, capability));
  });
  module.def("allow_tf32", [](bool allows) { allows_tf32 = allows; });
}

}  // namespace ortt::python
