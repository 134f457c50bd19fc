// Replays plans as CUDA graphs.
#pragma once

#include <mutex>

#include "core/tensor/device_memory.h"
#include "training_ops/gpu/cuda/blas.h"
#include "training_ops/gpu/cuda/context.h"

namespace ortt::gpu {

class CudaRecorder {
 public:
  CudaRecorder(const CudaContext& cuda, CudaBlas& blas) : cuda_(cuda), blas_(blas) {}

  // `stream` gives the stream that a replay goes to. `setting` gives whatever else than addresses
  // the work depends on.
  std::shared_ptr<Replayer> MakeReplayer(std::function<void*()> stream,
                                         std::function<int64_t()> setting);

  // The stream that is recording the calling thread's work, or null.
  static void* Recording();

 private:
  class Graphs;

  std::shared_ptr<void> Record(const std::function<void()>& queue);

  const CudaContext& cuda_;
  CudaBlas& blas_;
  std::mutex mutex_;
  // The default stream cannot record. Graphs also keep the cuBLAS workspace of the stream that
  // recorded them, so all are replayed on one stream.
  void* stream_ = nullptr;
  std::optional<void*> replaying_stream_;
};

}  // namespace ortt::gpu
