// The runtime's copies and waits, as torch calls them. Its kernels cannot run:
// test/python/stand_in.py puts the CPU's in their place.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>

#include "test/mock_cuda/card.h"

// NOLINTBEGIN(readability-identifier-naming)
namespace ortt::mock {

const size_t kMemoryBytes = size_t{8} << 30;

extern "C" {

cudaError_t cudaHostAlloc(void** block, size_t bytes, unsigned) {
  return *block = std::malloc(bytes), cudaSuccess;
}
cudaError_t cudaFreeHost(void* block) { return std::free(block), cudaSuccess; }

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const Locked card;
  if (kind != cudaMemcpyDeviceToHost) to = card->Reach(to, bytes);
  if (kind != cudaMemcpyHostToDevice) from = card->Reach(from, bytes);
  if (!to || !from) return cudaErrorInvalidValue;
  return std::memmove(to, from, bytes), cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return Finish(stream), cudaSuccess; }
cudaError_t cudaDeviceSynchronize() {
  const Locked card;
  return card->busy_streams.clear(), card->unfinished_events.clear(), cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Locked card;
  if (card->busy_streams.contains(stream)) card->unfinished_events[event] = stream;
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return Locked()->unfinished_events.contains(event) ? cudaErrorNotReady : cudaSuccess;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return Locked()->unfinished_events.erase(event), cudaSuccess;
}

}  // extern "C"

}  // namespace ortt::mock
// NOLINTEND(readability-identifier-naming)
