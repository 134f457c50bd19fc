// Reads device memory without waiting for work that is queued after the read.
#pragma once

#include <map>
#include <mutex>

#include "core/tensor/device_memory.h"
#include "training_ops/gpu/cuda/context.h"

namespace ortt::gpu {

class Mailboxes {
 public:
  explicit Mailboxes(const CudaContext& cuda) : cuda_(cuda) {}

  DeviceMemory::PendingRead Read(const void* device, int64_t bytes, void* stream);

 private:
  // Pinned memory, which a copy can fill while the host goes on, and the event that follows it.
  struct Box {
    void* host = nullptr;
    void* event = nullptr;
  };

  Box Take(int64_t bytes);

  const CudaContext& cuda_;
  std::mutex mutex_;
  std::multimap<int64_t, Box> free_;  // By size.
};

}  // namespace ortt::gpu
