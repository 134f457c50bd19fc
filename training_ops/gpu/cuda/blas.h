// Matrix products through cuBLAS, and through cuBLASLt where they add a bias.
#pragma once

#include <map>
#include <mutex>

#include "training_ops/gpu/cuda/api.h"
#include "training_ops/gpu/driver.h"

namespace ortt::gpu {

// The calling thread must have entered the device's context.
class CudaBlas {
 public:
  void Multiply(void* stream, bool allows_tf32, const Multiplication& sizes, const Factors& memory);

  // Creates what the stream's products need, which must not happen while it is being recorded.
  void Prepare(void* stream);

 private:
  template <typename Signature, typename... Args>
  void Do(const Function<Signature>& function, Args... args) const;
  void MultiplyAndAdd(void* stream, const Multiplication& sizes, const Factors& memory);
  void* HandleFor(void* stream);

  CublasApi api_;
  CublasLtApi lt_;
  std::mutex mutex_;
  std::map<void*, void*> handles_;
  void* lt_handle_ = nullptr;
};

}  // namespace ortt::gpu
