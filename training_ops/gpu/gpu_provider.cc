#include "training_ops/gpu/gpu_provider.h"

namespace ortt {

std::shared_ptr<const Provider> SharedGpuProvider(const std::string& name) {
  Fail<ErrorKind::kUnsupported>("this build has no {} provider", name);
}

std::shared_ptr<const Provider> MakeCudaProvider(int, std::shared_ptr<const gpu::Tenancy>) {
  return SharedGpuProvider("cuda");
}

}  // namespace ortt
