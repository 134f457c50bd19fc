#include "training_ops/gpu/cuda/mailboxes.h"

#include <bit>
#include <cstring>

namespace ortt::gpu {

// A box whose read is abandoned is never used again, since the copy may still be on its way.
DeviceMemory::PendingRead Mailboxes::Read(const void* device, int64_t bytes, void* stream) {
  const auto size = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)));
  const auto current = cuda_.Enter();
  const Box box = Take(size);
  cuda_.Do(cuda_.api.read, box.host, reinterpret_cast<uint64_t>(device), bytes, stream);
  cuda_.Do(cuda_.api.record_event, box.event, stream);
  return [=, this](void* host) {
    const auto waiting = cuda_.Enter();
    cuda_.Do(cuda_.api.await_event, box.event);
    std::memcpy(host, box.host, bytes);
    const std::scoped_lock lock(mutex_);
    free_.emplace(size, box);
  };
}

Mailboxes::Box Mailboxes::Take(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = free_.extract(bytes)) return found.mapped();
  Box box;
  cuda_.Do(cuda_.api.allocate_pinned, &box.host, bytes, 0);
  cuda_.Do(cuda_.api.create_event, &box.event, CudaApi::kUntimedEvent);
  return box;
}

}  // namespace ortt::gpu
