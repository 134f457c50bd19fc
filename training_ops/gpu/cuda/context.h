// A device's primary context, which is also the one that torch uses.
#pragma once

#include <memory>

#include "core/tensor/allocator.h"
#include "training_ops/gpu/cuda/api.h"

namespace ortt::gpu {

class CudaContext {
 public:
  explicit CudaContext(int ordinal);

  // Makes this the thread's current context until the returned guard is destroyed.
  [[nodiscard]] auto Enter() const {
    Do(api.push_context, handle_);
    const auto leave = [](const CudaApi* functions) {
      void* popped = nullptr;
      functions->pop_context(&popped);  // It cannot fail after a push.
    };
    return std::unique_ptr<const CudaApi, decltype(leave)>(&api);
  }

  template <typename Signature, typename... Args>
  void Do(const Function<Signature>& function, Args... args) const {
    Check(function.name(), function(args...));
  }

  void Check(const char* function, int status) const;

  CudaApi api;
  int capability = 0;

 private:
  void* handle_ = nullptr;
};

}  // namespace ortt::gpu
