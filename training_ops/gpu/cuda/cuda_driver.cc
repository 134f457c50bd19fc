#include "training_ops/gpu/cuda/cuda_driver.h"

#include <cstring>

#include "training_ops/gpu/cuda/compiler.h"
#include "training_ops/gpu/pool.h"

namespace ortt::gpu {
namespace {

uint64_t AddressOf(const void* device) { return reinterpret_cast<uint64_t>(device); }

// A device's primary context, which is also the one that torch uses.
class Context {
 public:
  explicit Context(int ordinal) {
    int device = 0;
    try {
      Do(api.init, 0);
      Do(api.get_device, &device, ordinal);
    } catch (const Error& error) {
      Fail<ErrorKind::kUnsupported>("the cuda provider found no device {}: {}", ordinal,
                                    error.what());
    }
    int major = 0, minor = 0;
    Do(api.get_attribute, &major, CudaApi::kMajorCapability, device);
    Do(api.get_attribute, &minor, CudaApi::kMinorCapability, device);
    capability = 10 * major + minor;
    Do(api.retain_context, &handle_, device);
  }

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

  void Check(const char* function, int status) const {
    if (status == 0) return;
    if (status == CudaApi::kOutOfMemory)
      throw OutOfMemory(Format("CUDA is out of memory in {}", function));
    const char* text = nullptr;
    Fail("{} failed with the CUDA status {}: {}", function, status,
         api.explain(status, &text) == 0 ? text : "unknown");
  }

  CudaApi api;
  int capability = 0;

 private:
  void* handle_ = nullptr;
};

class Blas {
 public:
  // cuBLAS is column-major, so this asks it for the transposed product, b^T * a^T.
  void Multiply(void* stream, bool allows_tf32, const Multiplication& x, const void* a,
                const void* b, void* c) {
    using Api = CublasApi;
    const bool is_double = x.dtype == DType::kFloat64;
    const int result = is_double ? Api::kFloat64 : Api::kFloat32;
    const int half = x.dtype == DType::kFloat16 ? Api::kFloat16 : Api::kBFloat16;
    const int operands = IsHalf(x.dtype) ? half : result;
    const int in_floats =
        allows_tf32 && x.dtype == DType::kFloat32 ? Api::kInTf32 : Api::kInFloat32;
    const float one = 1;
    const double wide_one = 1, zero = 0;  // Zero has the same bits in both types.
    const auto narrow = [](int64_t size) { return static_cast<int>(size); };
    const std::scoped_lock lock(mutex_);
    Do(api_.gemm, HandleFor(stream), int{x.b.is_transposed}, int{x.a.is_transposed}, narrow(x.n),
       narrow(x.m), narrow(x.k), is_double ? static_cast<const void*>(&wide_one) : &one, b,
       operands, narrow(x.b.pitch), x.b.batch_stride, a, operands, narrow(x.a.pitch),
       x.a.batch_stride, &zero, c, result, narrow(x.c.pitch), x.c.batch_stride, narrow(x.batch),
       is_double ? Api::kInFloat64 : in_floats, Api::kAnyAlgorithm);
  }

 private:
  template <typename Signature, typename... Args>
  void Do(const Function<Signature>& function, Args... args) const {
    const int status = function(args...);
    if (status == CublasApi::kOutOfMemory)
      throw OutOfMemory(Format("CUDA is out of memory in {}", function.name()));
    ORTT_CHECK(status == 0, "{} failed: {}", function.name(), api_.explain(status));
  }

  // Each stream gets its own cuBLAS handle. Streams that shared a handle would share its workspace,
  // and results could vary from run to run.
  void* HandleFor(void* stream) {
    if (const auto known = handles_.find(stream); known != handles_.end()) return known->second;
    void* handle = nullptr;
    Do(api_.create, &handle);
    Do(api_.set_stream, handle, stream);
    return handles_[stream] = handle;
  }

  CublasApi api_;
  std::mutex mutex_;
  std::map<void*, void*> handles_;
};

// The driver lives until the process exits, so memory is the only resource that it releases.
class CudaDriver final : public Driver {
 public:
  CudaDriver(int ordinal, std::shared_ptr<const Tenancy> tenancy, bool allows_tf32)
      : cuda_(ordinal), tenancy_(std::move(tenancy)), allows_tf32_(allows_tf32) {}

  Capabilities capabilities() const override {
    return {
        .provider = "cuda", .multiplies_halves = cuda_.capability >= 80, .argument_bytes = 4096};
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

  // A scalar, such as a seed, is passed by value, so the host need not wait for a copy to read it.
  void Write(const void* host, void* device, int64_t bytes) override {
    const auto current = cuda_.Enter();
    if (bytes > 16 || bytes % 4 != 0 || AddressOf(device) % 4 != 0) {
      cuda_.Do(api().write, AddressOf(device), host, bytes, Stream());
      return Synchronize();
    }
    for (int64_t offset = 0; offset < bytes; offset += 4) {
      unsigned word = 0;
      std::memcpy(&word, static_cast<const std::byte*>(host) + offset, sizeof(word));
      cuda_.Do(api().fill, AddressOf(device) + offset, word, 1, Stream());
    }
  }

  void Read(const void* device, void* host, int64_t bytes) override {
    const auto current = cuda_.Enter();
    cuda_.Do(api().read, host, AddressOf(device), bytes, Stream());
    Synchronize();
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
      int most_lanes = 0;
      cuda_.Do(api().get_kernel, &kernel, module, name.c_str());
      cuda_.Do(api().ask_kernel, &most_lanes, CudaApi::kMostLanes, kernel);
      kernels.push_back(most_lanes >= lanes ? kernel : nullptr);
    }
    return kernels;
  }

  void Launch(void* kernel, int64_t groups, int64_t lanes,
              std::span<const Argument> arguments) override {
    std::vector<void*> places;
    places.reserve(arguments.size());
    for (const Argument& argument : arguments)
      places.push_back(const_cast<uint64_t*>(&argument.bits));
    const auto current = cuda_.Enter();
    cuda_.Do(api().launch, kernel, groups, 1, 1, lanes, 1, 1, 0, Stream(), places.data(), nullptr);
  }

  void Multiply(const Multiplication& sizes, const void* a, const void* b, void* c) override {
    const auto current = cuda_.Enter();
    blas_.Multiply(Stream(), tenancy_ ? tenancy_->AllowsTf32() : allows_tf32_, sizes, a, b, c);
  }

 private:
  const CudaApi& api() const { return cuda_.api; }
  void* Stream() const { return tenancy_ ? tenancy_->Stream() : nullptr; }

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

  Context cuda_;
  CudaCompiler compiler_;
  Blas blas_;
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
