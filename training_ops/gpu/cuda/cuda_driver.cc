#include "training_ops/gpu/cuda/cuda_driver.h"

#include <cstdlib>

#include "training_ops/gpu/cuda/compiler.h"
#include "training_ops/gpu/cuda/mailboxes.h"
#include "training_ops/gpu/cuda/recorder.h"
#include "training_ops/gpu/pool.h"

namespace ortt::gpu {
namespace {

uint64_t AddressOf(const void* device) { return reinterpret_cast<uint64_t>(device); }

// The driver lives until the process exits, so memory is the only resource that it releases.
class CudaDriver final : public Driver {
 public:
  CudaDriver(int ordinal, std::shared_ptr<const Tenancy> tenancy, bool allows_tf32)
      : cuda_(ordinal), tenancy_(std::move(tenancy)), allows_tf32_(allows_tf32) {}

  Capabilities capabilities() const override {
    return {.provider = "cuda",
            .multiplies_halves = cuda_.capability >= 80,
            .argument_bytes = 4096,
            .shares_launches = true};
  }

  std::shared_ptr<void> Allocate(int64_t bytes) override {
    return tenancy_ ? tenancy_->Allocate(std::max<int64_t>(bytes, 1))
                    : pool_.Allocate(bytes, shared_from_this());
  }

  void Trim() override { pool_.Trim(); }

  void Synchronize() override {
    const auto current = cuda_.Enter();
    cuda_.Do(api().synchronize, Stream());
  }

  // CUDA takes a small copy from pageable memory into its queue, and does not wait for the device.
  // The caller's memory may be pinned, and would then be read only when the copy runs.
  void Write(const void* host, void* device, int64_t bytes) override {
    constexpr int64_t kMostQueuedBytes = 1 << 16;
    const auto current = cuda_.Enter();
    if (bytes > kMostQueuedBytes) {
      cuda_.Do(api().write, AddressOf(device), host, bytes, Stream());
      return Synchronize();
    }
    const std::string pageable(static_cast<const char*>(host), bytes);
    cuda_.Do(api().write, AddressOf(device), pageable.data(), bytes, Stream());
  }

  void Read(const void* device, void* host, int64_t bytes) override {
    const auto current = cuda_.Enter();
    cuda_.Do(api().read, host, AddressOf(device), bytes, Stream());
    Synchronize();
  }

  PendingRead ReadLater(const void* device, int64_t bytes) override {
    return mailboxes_.Read(device, bytes, Stream());
  }

  void Clear(void* device, int64_t bytes) override {
    const auto current = cuda_.Enter();
    cuda_.Do(api().fill, AddressOf(device), 0, bytes / 4, Stream());
  }

  bool SplitsBlocks() const override { return tenancy_ != nullptr; }

  // Replay has never run on a card, so it is off unless a user asks for it.
  std::shared_ptr<Replayer> MakeReplayer() override {
    const char* wish = std::getenv("ORTT_CUDA_GRAPHS");
    if (!wish || std::string_view(wish) != "1") return nullptr;
    return recorder_.MakeReplayer([this] { return Stream(); },
                                  [this] { return int64_t{AllowsTf32()}; });
  }

  std::vector<void*> Compile(const std::string& source, std::span<const std::string> names,
                             int64_t lanes) override {
    const std::string image = compiler_.Compile(source, cuda_.capability);
    const auto current = cuda_.Enter();
    void* module = nullptr;
    cuda_.Do(api().load_module, &module, image.c_str());
    std::vector<void*> kernels;
    for (const std::string& name : names) {
      void* kernel = nullptr;
      int most_lanes = 0, local_bytes = 0;
      cuda_.Do(api().get_kernel, &kernel, module, name.c_str());
      cuda_.Do(api().ask_kernel, &most_lanes, CudaApi::kMostLanes, kernel);
      cuda_.Do(api().ask_kernel, &local_bytes, CudaApi::kLocalBytes, kernel);
      // In a work-group of half the size, a lane may have all the registers that it can name.
      const bool spills = local_bytes > 0 && lanes == kLanes;
      kernels.push_back(most_lanes >= lanes && !spills ? kernel : nullptr);
    }
    return kernels;
  }

  void Launch(void* kernel, int64_t groups, int64_t lanes,
              std::span<const Argument> arguments) override {
    std::vector<void*> places;
    places.reserve(arguments.size());
    for (const Argument& argument : arguments)
      places.push_back(const_cast<void*>(argument.contents ? argument.contents : &argument.bits));
    const auto current = cuda_.Enter();
    cuda_.Do(api().launch, kernel, groups, 1, 1, lanes, 1, 1, 0, Stream(), places.data(), nullptr);
  }

  void Multiply(const Multiplication& sizes, const Factors& memory) override {
    const auto current = cuda_.Enter();
    blas_.Multiply(Stream(), AllowsTf32(), sizes, memory);
  }

 private:
  const CudaApi& api() const { return cuda_.api; }
  bool AllowsTf32() const { return tenancy_ ? tenancy_->AllowsTf32() : allows_tf32_; }

  void* Stream() const {
    if (void* const recording = CudaRecorder::Recording()) return recording;
    return tenancy_ ? tenancy_->Stream() : nullptr;
  }

  void* Acquire(int64_t bytes) {
    const auto current = cuda_.Enter();
    uint64_t block = 0;
    const int status = api().allocate(&block, bytes);
    if (status == CudaApi::kOutOfMemory) return nullptr;
    cuda_.Check(api().allocate.name(), status);
    return reinterpret_cast<void*>(block);  // NOLINT(performance-no-int-to-ptr)
  }

  // Errors are ignored. They occur only if the context is broken or destroyed, which the next run
  // reports.
  void Release(void* block) noexcept {
    try {
      const auto current = cuda_.Enter();
      Synchronize();
      cuda_.Do(api().free, AddressOf(block));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  CudaContext cuda_;
  CudaCompiler compiler_;
  CudaBlas blas_;
  Mailboxes mailboxes_{cuda_};
  CudaRecorder recorder_{cuda_, blas_};
  std::shared_ptr<const Tenancy> tenancy_;
  bool allows_tf32_;
  Pool pool_{"the CUDA device", [this](int64_t bytes) { return Acquire(bytes); },
             [this](void* block) { Release(block); }};
};

}  // namespace

std::shared_ptr<Driver> OpenCuda(bool allows_tf32) {
  return std::make_shared<CudaDriver>(0, nullptr, allows_tf32);
}

std::shared_ptr<Driver> OpenCuda(int ordinal, std::shared_ptr<const Tenancy> tenancy) {
  return std::make_shared<CudaDriver>(ordinal, std::move(tenancy), false);
}

}  // namespace ortt::gpu
