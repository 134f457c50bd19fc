#include "training_ops/gpu/cuda/recorder.h"

#include <map>

namespace ortt::gpu {
namespace {

thread_local void* recording_stream = nullptr;

}  // namespace

// A caching allocator soon gives a plan the same addresses on every step. The first run with some
// addresses is an ordinary one, which compiles the kernels. The second is recorded.
class CudaRecorder::Graphs final : public Replayer {
 public:
  Graphs(CudaRecorder& recorder, std::function<void*()> stream, std::function<int64_t()> setting)
      : recorder_(recorder), stream_(std::move(stream)), setting_(std::move(setting)) {}

  void Run(const Dims& addresses, const std::function<void()>& queue) override {
    constexpr size_t kMostGraphs = 16;
    void* const stream = stream_();
    const Dims key = Join(addresses, Dims{setting_()});
    std::unique_lock lock(recorder_.mutex_);
    if (graphs_.size() >= kMostGraphs && !graphs_.contains(key)) graphs_.clear();
    const auto [entry, is_new] = graphs_.try_emplace(key);
    if (is_new || recorder_.replaying_stream_.value_or(stream) != stream) {
      lock.unlock();
      return queue();
    }
    recorder_.replaying_stream_ = stream;
    const CudaContext& cuda = recorder_.cuda_;
    const auto current = cuda.Enter();
    if (!entry->second) entry->second = recorder_.Record(queue);
    cuda.Do(cuda.api.launch_graph, entry->second.get(), stream);
  }

 private:
  CudaRecorder& recorder_;
  std::function<void*()> stream_;
  std::function<int64_t()> setting_;
  std::map<Dims, std::shared_ptr<void>> graphs_;
};

std::shared_ptr<Replayer> CudaRecorder::MakeReplayer(std::function<void*()> stream,
                                                     std::function<int64_t()> setting) {
  return std::make_shared<Graphs>(*this, std::move(stream), std::move(setting));
}

void* CudaRecorder::Recording() { return recording_stream; }

std::shared_ptr<void> CudaRecorder::Record(const std::function<void()>& queue) {
  const CudaApi& api = cuda_.api;
  if (!stream_) cuda_.Do(api.create_stream, &stream_, CudaApi::kNonBlockingStream);
  blas_.Prepare(stream_);
  cuda_.Do(api.begin_capture, stream_, CudaApi::kRelaxedCapture);
  recording_stream = stream_;
  std::exception_ptr failure;
  try {
    queue();
  } catch (...) {
    failure = std::current_exception();
  }
  recording_stream = nullptr;
  void *graph = nullptr, *runnable = nullptr;
  const int status = api.end_capture(stream_, &graph);
  const std::shared_ptr<void> owner(graph, [&api](void* held) {
    if (held) api.destroy_graph(held);
  });
  if (failure) std::rethrow_exception(failure);
  cuda_.Check(api.end_capture.name(), status);
  cuda_.Do(api.instantiate_graph, &runnable, graph, 0);
  return {runnable, [&api](void* held) { api.destroy_runnable(held); }};
}

}  // namespace ortt::gpu
