// The runtime's launches, copies and waits, as torch calls them. The rest of the runtime is the
// mock's.
#include <cuda_runtime_api.h>

#include "test/counting_cuda/tally.h"

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier)
namespace ortt::counting {

extern "C" {

// nvcc turns `kernel<<<...>>>(...)` into these. The caller's operator names the launch.
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t) { return 0; }
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) { return cudaSuccess; }
cudaError_t __cudaGetKernel(cudaKernel_t*, const void*) { return cudaSuccess; }
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t) {
  return Launch("kernel"), cudaSuccess;
}
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return Launch("kernel"), cudaSuccess;
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return Launch("kernel"), cudaSuccess;
}
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

// What torch and CUB ask before they choose a kernel and its grid.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp card;
  cudaGetDeviceProperties(&card, device);
  const auto answer = [&](auto number) { return *value = static_cast<int>(number), cudaSuccess; };
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return answer(card.major);
    case cudaDevAttrComputeCapabilityMinor:
      return answer(card.minor);
    case cudaDevAttrMultiProcessorCount:
      return answer(card.multiProcessorCount);
    case cudaDevAttrWarpSize:
      return answer(card.warpSize);
    case cudaDevAttrMaxGridDimX:
      return answer(card.maxGridSize[0]);
    case cudaDevAttrMaxThreadsPerBlock:
      return answer(card.maxThreadsPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return answer(card.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return answer(card.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return answer(card.sharedMemPerMultiprocessor);
    default:
      return cudaErrorNotSupported;
  }
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return *blocks = 2, cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                                   int lanes, size_t bytes,
                                                                   unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, lanes, bytes);
}

cudaError_t cudaHostAlloc(void** block, size_t bytes, unsigned) {
  return *block = AllocatePinned(bytes), cudaSuccess;
}
cudaError_t cudaFreeHost(void* block) { return FreePinned(block), cudaSuccess; }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  const Direction direction = kind == cudaMemcpyHostToDevice   ? Direction::kToDevice
                              : kind == cudaMemcpyDeviceToHost ? Direction::kToHost
                                                               : Direction::kOnDevice;
  return Copy(to, from, bytes, direction) ? cudaSuccess : cudaErrorInvalidValue;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t status = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  if (kind != cudaMemcpyDeviceToDevice) WaitForAll();
  return status;
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  const char byte = static_cast<char>(value);
  return bytes == 0 || Fill(to, {&byte, 1}, bytes) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) { return WaitForAll(), cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return WaitForAll(), cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) { return Record(event), cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return WaitFor(event), cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return IsFinished(event) ? cudaSuccess : cudaErrorNotReady;
}

}  // extern "C"

}  // namespace ortt::counting
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
