// NVIDIA's driver and NVRTC, as our provider calls them. The host's C++ compiler builds the
// kernels.
#undef _FORTIFY_SOURCE  // It forbids a _longjmp to another stack.

#include <cuda.h>
#include <dlfcn.h>
#include <nvrtc.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <csetjmp>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "test/mock_cuda/card.h"

// NOLINTBEGIN(performance-no-int-to-ptr, readability-identifier-naming)
namespace ortt::mock {
namespace {

constexpr unsigned kMostLanes = 256;

constexpr const char* kBuiltIns = R"(
#include <math.h>
#include <stdlib.h>
#include <new>
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(lanes, groups)
extern "C" {
struct Index { unsigned x; } blockIdx, threadIdx;
void (*__syncthreads)();
unsigned long shift;
}
// Every lane of a group runs each shuffle, so a barrier can stand in for a warp's lockstep.
template <typename T> T __shfl_xor_sync(unsigned, T value, int distance) {
  static T values[2][1024];
  static bool turns[1024];
  T* const row = values[turns[threadIdx.x] ^= true];
  row[threadIdx.x] = value;
  __syncthreads();
  if (distance < 1 || distance >= 32) abort();
  return row[threadIdx.x ^ distance];
}
template <typename T> void Shift(T&, long) {}
static void Shift(char*& address, int) { address -= shift; }
template <typename T> auto Shift(T& table, int) -> decltype(void(table.addresses)) {
  for (char*& address : table.addresses) address -= shift;
}
template <typename T> T Read(void* place) { T value = *static_cast<T*>(place); Shift(value, 0); return value; }
// A launch keeps its arguments by value, behind the function that calls the kernel with them.
template <typename Call> struct Bound { void (*run)(void*); Call call; };
template <typename... Args> void* Keep(void (*kernel)(Args...), Args... args) {
  const auto call = [=] { kernel(args...); };
  typedef Bound<decltype(call)> Kept;
  return new (malloc(sizeof(Kept))) Kept{[](void* self) { static_cast<Kept*>(self)->call(); }, call};
}
template <typename... Args, unsigned long... kIndex>
void* Bind(void (*kernel)(Args...), void** places, std::index_sequence<kIndex...>) {
  return Keep(kernel, Read<Args>(places[kIndex])...);
}
template <typename... Args>
void* Bind(void (*kernel)(Args...), void** places) {
  return Bind(kernel, places, std::index_sequence_for<Args...>());
}
)";

struct Kernel {
  std::string title;
  void* (*bind)(void** arguments);
  unsigned* group;
  unsigned* lane;
};

// Runs a work-group. Each lane is a coroutine, and they take turns from one barrier to the next.
// They switch with _longjmp, since swapcontext makes a system call each time.
class Lanes {
 public:
  static Lanes& Only() {
    static auto* const lanes = new Lanes();
    return *lanes;
  }

  // False if only some of the lanes reached a barrier.
  bool Run(const Kernel& kernel, void* bound, unsigned count) {
    kernel_ = &kernel;
    bound_ = bound;
    for (finished_ = 0; finished_ == 0;) {
      for (*kernel.lane = 0; *kernel.lane < count; ++*kernel.lane) Resume(*kernel.lane);
    }
    if (finished_ == count) return true;
    is_started_ = {};
    return false;
  }

  [[gnu::noinline]] static void Barrier() {
    Lanes& self = Only();
    if (_setjmp(self.paused_[*self.kernel_->lane]) == 0) _longjmp(self.launcher_, 1);
  }

 private:
  [[gnu::noinline]] void Resume(unsigned lane) {
    if (_setjmp(launcher_) != 0) return;
    if (is_started_[lane]) _longjmp(paused_[lane], 1);
    is_started_[lane] = true;
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {.ss_sp = stacks_[lane].data(), .ss_size = stacks_[lane].size()};
    makecontext(&start, Serve, 0);
    setcontext(&start);
  }

  static void Serve() {
    for (Lanes& self = Only();; Barrier()) {
      (*static_cast<void (**)(void*)>(self.bound_))(self.bound_);
      ++self.finished_;
    }
  }

  const Kernel* kernel_ = nullptr;
  void* bound_ = nullptr;
  unsigned finished_ = 0;
  std::jmp_buf launcher_{};
  std::array<std::jmp_buf, kMostLanes> paused_{};
  std::array<bool, kMostLanes> is_started_{};
  std::array<std::array<char, (1 << 15) + 64>, kMostLanes> stacks_{};  // +64 avoids cache aliasing.
};

// Builds a module's source as a shared library that traps on a misaligned read, as a card does,
// with a function `bind_<name>` for each kernel.
void* Build(const std::string& source) {
  const std::string stem =
      std::filesystem::temp_directory_path() / ("ortt-mock-cuda-" + std::to_string(getpid()) + "-" +
                                                std::to_string(std::hash<std::string>()(source)));
  std::ofstream file(stem + ".cc");
  file << "#include <utility>\n" << kBuiltIns << source;
  const std::string mark = "\nKERNEL ";
  for (size_t at = 0; (at = source.find(mark, at)) != std::string::npos;) {
    at += mark.size();
    const std::string name = source.substr(at, source.find('(', at) - at);
    file << "extern \"C\" void* bind_" << name << "(void** places) { return Bind(" << name
         << ", places); }\n";
  }
  file.close();
  const std::string command =
      "c++ -std=c++14 -Og -w -fsanitize=alignment -fsanitize-undefined-trap-on-error -shared -fPIC "
      "'" +
      stem + ".cc' -o '" + stem + ".so'";
  const bool is_built = std::system(command.c_str()) == 0;  // NOLINT(*-command-processor)
  void* const module = is_built ? dlopen((stem + ".so").c_str(), RTLD_NOW) : nullptr;
  for (const char* suffix : {".cc", ".so"}) std::filesystem::remove(stem + suffix);
  return module;
}

// A recording would have to keep the host's memory, so it takes no copy.
CUresult Copy(void* to, const void* from, size_t bytes, CUstream stream) {
  const Locked card;
  if (!to || !from || card->recordings.contains(stream)) return CUDA_ERROR_INVALID_VALUE;
  card->bytes_moved += bytes;
  return Queue(stream, [=] { return std::memcpy(to, from, bytes); }) ? CUDA_SUCCESS
                                                                     : CUDA_ERROR_INVALID_VALUE;
}

std::string& SourceOf(nvrtcProgram program) { return *reinterpret_cast<std::string*>(program); }

}  // namespace

extern "C" {

CUresult cuInit(unsigned flags) { return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
CUresult cuGetErrorString(CUresult, const char** text) {
  return *text = "refused by the mock", CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return *device = 7, ordinal == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
  const bool is_known = *value > 0 || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR;
  return is_known && device == 7 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return *context = reinterpret_cast<CUcontext>(1), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* is_active) {
  return *is_active = 1, CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) { return cuDevicePrimaryCtxRetain(context, 0); }
CUresult cuCtxPushCurrent(CUcontext context) {
  return ++Contexts(), context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxPopCurrent(CUcontext*) { return --Contexts(), CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) {
  ++Locked()->calls["cuStreamSynchronize"];
  return Finish(stream), Contexts() > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return *event = reinterpret_cast<CUevent>(1),
         flags == CU_EVENT_DISABLE_TIMING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuEventRecord(CUevent, CUstream stream) {
  return Queue(stream, [] { return true; }) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuEventSynchronize(CUevent) {
  return ++Locked()->calls["cuEventSynchronize"], CUDA_SUCCESS;
}
CUresult cuMemHostAlloc(void** block, size_t bytes, unsigned) {
  return *block = std::malloc(bytes), Contexts() > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuMemAlloc(CUdeviceptr* block, size_t bytes) {
  if (Contexts() == 0 || bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  *block = Locked()->Allocate(bytes);
  return *block != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemFree(CUdeviceptr block) {
  return Locked()->Free(block) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return Copy(Locked()->Reach(to, bytes), from, bytes, stream);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Copy(to, Locked()->Reach(from, bytes), bytes, stream);
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream stream) {
  return to % 4 != 0 ? CUDA_ERROR_INVALID_VALUE
                     : cuMemcpyHtoDAsync(to, std::vector(count, word).data(), 4 * count, stream);
}

// The mock's NVRTC compiles nothing, so `image` is the kernel's source text.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = static_cast<CUmodule>(Build(static_cast<const char*>(image)));
  if (Contexts() == 0 || !*module) return CUDA_ERROR_INVALID_IMAGE;
  *static_cast<void (**)()>(dlsym(*module, "__syncthreads")) = Lanes::Barrier;
  *static_cast<uint64_t*>(dlsym(*module, "shift")) = kAddressShift;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  void* const bind = dlsym(module, (std::string("bind_") + name).c_str());
  if (!bind) return CUDA_ERROR_NOT_FOUND;
  *function = reinterpret_cast<CUfunction>(new Kernel{
      std::string(name, std::strchr(name, '_')), reinterpret_cast<void* (*)(void**)>(bind),
      static_cast<unsigned*>(dlsym(module, "blockIdx")),
      static_cast<unsigned*>(dlsym(module, "threadIdx"))});
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  if (attribute == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES) return *value = 0, CUDA_SUCCESS;
  *value = Locked()->most_lanes;
  return attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? CUDA_SUCCESS
                                                              : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernel(CUfunction function, unsigned groups, unsigned grid_y, unsigned grid_z,
                        unsigned lanes, unsigned block_y, unsigned block_z, unsigned,
                        CUstream stream, void** arguments, void** extra) {
  const Locked card;
  const bool is_plain = grid_y * grid_z * block_y * block_z == 1 && !extra;
  if (!is_plain || groups == 0 || lanes > kMostLanes) return CUDA_ERROR_INVALID_VALUE;
  if (static_cast<int>(lanes) > card->most_lanes) return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  const Kernel& kernel = *reinterpret_cast<const Kernel*>(function);
  ++card->calls[kernel.title];
  ++card->calls["cuLaunchKernel"];
  const std::shared_ptr<void> bound(kernel.bind(arguments), std::free);
  const auto run = [&kernel, bound, groups, lanes] {
    for (*kernel.group = 0; *kernel.group < groups; ++*kernel.group) {
      if (!Lanes::Only().Run(kernel, bound.get(), lanes)) return false;
    }
    return true;
  };
  return Queue(stream, run) ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

const char* nvrtcGetErrorString(nvrtcResult) { return "refused by the mock"; }
nvrtcResult nvrtcGetNumSupportedArchs(int* count) { return *count = 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetSupportedArchs(int* list) { return *list = 90, NVRTC_SUCCESS; }
nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int,
                               const char* const*, const char* const*) {
  return *program = reinterpret_cast<nvrtcProgram>(new std::string(source)), NVRTC_SUCCESS;
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  return delete &SourceOf(*program), NVRTC_SUCCESS;
}
nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int, const char* const*) {
  const char* refused = Locked()->refused_text;
  return refused && SourceOf(program).find(refused) != std::string::npos ? NVRTC_ERROR_COMPILATION
                                                                         : NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* bytes) {
  return *bytes = SourceOf(program).size(), NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
  return SourceOf(program).copy(image, std::string::npos), NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetPTXSize(nvrtcProgram, size_t*) { return NVRTC_ERROR_INVALID_PROGRAM; }
nvrtcResult nvrtcGetPTX(nvrtcProgram, char*) { return NVRTC_ERROR_INVALID_PROGRAM; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* bytes) {
  return *bytes = 0, NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char*) { return NVRTC_SUCCESS; }

// Our provider first asks for an already loaded NVRTC, cuBLAS and cuBLASLt, and gets this library
// instead. The real dlopen must be a tail call, since the loader searches its caller's run path.
void* dlopen(const char* file, int mode) {
  static const auto real = reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"));
  const std::string_view name = file ? file : "";
  const bool is_ours =
      name == "libnvrtc.so.13" || name == "libcublas.so.13" || name == "libcublasLt.so.13";
  return real(is_ours && (mode & RTLD_NOLOAD) != 0 ? "libcuda.so.1" : file, mode);
}

}  // extern "C"

}  // namespace ortt::mock
// NOLINTEND(performance-no-int-to-ptr, readability-identifier-naming)
