// Stands in for the optional parts that a build leaves out.
#include "training_ops/cpu/onednn.h"
#include "training_ops/cpu/thread_pool.h"
#include "training_ops/gpu/gpu_provider.h"
#include "training_ops/gpu/opencl/opencl_driver.h"

namespace ortt {

#if !ORTT_OPENMP
void cpu::RunOnThreads(int count, const TeamTask& task) { RunOnOwnPool(count, task); }
int cpu::DefaultThreads() { return UsableCores(); }
#endif

#if !ORTT_ONEDNN
bool cpu::HasOneDnn() { return false; }
bool cpu::MultipliesHalves(DType) { return false; }
bool cpu::HasFastWeightGradient(const Convolution&) { return false; }

std::optional<Kernel> cpu::PrepareOneDnnMatMul(KernelContext&, const ProductLayouts&) {
  return std::nullopt;
}

void cpu::MultiplyInOneDnn(const ProductLayouts&, const void*, const void*, const float*, float*,
                           int) {
  Fail<ErrorKind::kUnsupported>("this build has no oneDNN");
}

Kernel cpu::PrepareOneDnnConvolution(KernelContext&, const Convolution&) {
  Fail<ErrorKind::kUnsupported>("this build has no oneDNN");
}
#endif

#if !ORTT_GPU
std::shared_ptr<const Provider> SharedGpuProvider(const std::string& name, bool) {
  Fail<ErrorKind::kUnsupported>("the provider '{}' needs a build with ORTT_GPU=ON", name);
}
bool HasGpuKernel(const std::string&) { return false; }
#elif !ORTT_OPENCL
std::shared_ptr<gpu::Driver> gpu::OpenOpenCl() {
  Fail<ErrorKind::kUnsupported>("the provider 'opencl' needs a build with ORTT_OPENCL=ON");
}
#endif

}  // namespace ortt
