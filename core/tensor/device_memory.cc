#include "core/tensor/device_memory.h"

namespace ortt {

Tensor DeviceMemory::CopyOfConstant(const Tensor& constant) {
  const auto [first, bytes] = constant.layout().Span();
  const std::pair<const void*, int64_t> key = {constant.data<std::byte>() + first, bytes};
  std::unique_lock lock(mutex_);
  std::shared_ptr<void> start = constants_[key].lock();
  lock.unlock();
  if (!start) {
    std::shared_ptr<void> block = Allocate(bytes);
    if (bytes > 0) Write(key.first, block.get(), bytes);
    Synchronize();  // It may be read from another stream.
    // The original is held, so that no other constant can take its address.
    start = {block.get(),
             [self = shared_from_this(), key, block, original = constant](void*) mutable {
               std::unique_lock erasing(self->mutex_);
               if (self->constants_[key].expired()) self->constants_.erase(key);
               erasing.unlock();
               block.reset();
               original = {};
             }};
    lock.lock();
    constants_[key] = start;
    lock.unlock();
  }
  return {constant.layout(), {start, static_cast<std::byte*>(start.get()) - first}, this};
}

}  // namespace ortt
