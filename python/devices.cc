// Binds the choice of providers.
#include "core/base/switches.h"
#include "python/bindings.h"
#include "python/conversions.h"
#include "python/torch_lender.h"
#include "python/torch_tenancy.h"
#include "training_ops/gpu/cuda/compiler.h"
#include "training_ops/gpu/dialect.h"
#include "training_ops/gpu/driver.h"

namespace nb = nanobind;

namespace ortt::python {
namespace {

// Each device has one provider, which keeps the `allocate` and `view` of the first call.
Environment OnCudaTensors(const Environment& environment, int ordinal, const nb::callable& allocate,
                          const nb::callable& view) {
  // Never destroyed, since torch may be gone by then. The GIL guards it.
  static auto* const providers = new std::map<int, std::shared_ptr<const Provider>>();
  std::shared_ptr<const Provider>& provider = (*providers)[ordinal];
  if (!provider)
    provider = MakeCudaProvider(ordinal, std::make_shared<TorchTenancy>(ordinal, allocate, view));
  Environment result = environment.With(provider);
  result.callers_device = ordinal;
  return result;
}

}  // namespace

void BindDevices(nb::module_& module, nb::class_<Environment>& environment) {
  environment.def("on", &Environment::On).def("on_cuda_tensors", OnCudaTensors);
  environment.def("borrowing", BorrowingFromTorch);
  environment.def("generated_kernels", [](const Environment& self) {
    return GeneratedKernels(PlanningProvider(self.providers));
  });
  module.def("compile_for_cuda", [](const std::string& kernels, int capability, int64_t lanes) {
    std::string report;
    std::optional<nb::gil_scoped_release> no_gil(std::in_place);
    const std::string code =
        gpu::CudaCompiler().Compile(gpu::Prelude(lanes) + kernels, capability, &report);
    no_gil.reset();
    return nb::make_tuple(AsBytes(code), report.c_str());
  });
  module.def("is_enabled", [](const std::string& name) { return IsEnabled(name); });
  module.def("allow_tf32", AllowTf32);
}

}  // namespace ortt::python
