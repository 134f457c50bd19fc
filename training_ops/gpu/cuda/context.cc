#include "training_ops/gpu/cuda/context.h"

#include "core/base/error.h"

namespace ortt::gpu {

CudaContext::CudaContext(int ordinal) {
  int device = 0;
  try {
    Do(api.init, 0);
    Do(api.get_device, &device, ordinal);
  } catch (const Error& error) {
    Fail<ErrorKind::kUnsupported>("the cuda provider found no device {}: {}", ordinal,
                                  error.what());
  }
  int major = 0, minor = 0;
  Do(api.get_attribute, &major, CudaApi::kMajorCapability, device);
  Do(api.get_attribute, &minor, CudaApi::kMinorCapability, device);
  capability = 10 * major + minor;
  Do(api.retain_context, &handle_, device);
}

void CudaContext::Check(const char* function, int status) const {
  if (status == 0) return;
  if (status == CudaApi::kOutOfMemory)
    throw OutOfMemory(Format("CUDA is out of memory in {}", function));
  const char* text = nullptr;
  Fail("{} failed with the CUDA status {}: {}", function, status,
       api.explain(status, &text) == 0 ? text : "unknown");
}

}  // namespace ortt::gpu
