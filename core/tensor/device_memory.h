// Memory that the host cannot address, such as a GPU's.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "core/tensor/allocator.h"
#include "core/tensor/tensor.h"

namespace ortt {

// Records a device's work once, and then queues all of it with one call. It is thread-safe.
class Replayer {
 public:
  virtual ~Replayer() = default;

  // Has the effect of calling `queue`, whose work must follow from `addresses` alone.
  virtual void Run(const Dims& addresses, const std::function<void()>& queue) = 0;
};

// Its pointers take offsets like any others, and are never dereferenced. Work on the device runs in
// the order in which it was given, so a block may be freed while a queued kernel still uses it.
class DeviceMemory : public Allocator, public std::enable_shared_from_this<DeviceMemory> {
 public:
  // Both return once the host buffer may be used again.
  virtual void Write(const void* host, void* device, int64_t bytes) = 0;
  virtual void Read(const void* device, void* host, int64_t bytes) = 0;

  // Queues a read. The result waits for that read alone, and copies the bytes to the host buffer.
  using PendingRead = std::function<void(void* host)>;
  virtual PendingRead ReadLater(const void* device, int64_t bytes) = 0;

  // Queues the writing of zeros. `bytes` is a multiple of 4.
  virtual void Clear(void* device, int64_t bytes) = 0;

  // Whether memory that is freed can serve requests of other sizes.
  virtual bool SplitsBlocks() const { return false; }

  // Null unless the device replays.
  virtual std::shared_ptr<Replayer> MakeReplayer() { return nullptr; }

  // Waits for all that is queued.
  virtual void Synchronize() = 0;

  // A device copy of an immutable host tensor. Callers share one copy for as long as any holds it.
  Tensor CopyOfConstant(const Tensor& constant);

 private:
  std::mutex mutex_;
  std::map<std::pair<const void*, int64_t>, std::weak_ptr<void>> constants_;
};

}  // namespace ortt
