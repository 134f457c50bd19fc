// A stand-in for NVIDIA's driver, NVRTC and cuBLAS, written against their own headers, so that our
// CUDA driver can run where there is no GPU. It compiles kernels with the host's C++ compiler. It
// refuses what the real ones would: a call with no context, memory that is not the device's, a
// pitch that is too small. It says nothing about speed, or about races between threads.
#if __has_include(<cublas_v2.h>) && __has_include(<nvrtc.h>)

#include <cublas_v2.h>
#include <cuda.h>
#include <dlfcn.h>
#include <dlpack/dlpack.h>
#include <nvrtc.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <regex>
#include <set>
#include <string>
#include <utility>
#include <vector>

// NOLINTBEGIN(performance-no-int-to-ptr, readability-identifier-naming,
// readability-inconsistent-declaration-parameter-name)
namespace {

constexpr size_t kMemory = size_t{1} << 28;
constexpr unsigned kMostLanes = 256;

constexpr const char* kBuiltIns = R"(
#include <math.h>
#include <tuple>
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(lanes)
extern "C" { struct Index { unsigned x; } blockIdx, threadIdx; void (*__syncthreads)(); }
template <typename... Args>
void Call(void (*kernel)(Args...), void** places) {
  std::apply(kernel, std::tuple<Args...>{*static_cast<Args*>(*places++)...});
}
)";

struct Kernel {
  void (*run)(void**);
  unsigned* group;
  unsigned* lane;
};

struct State {
  char* memory =
      static_cast<char*>(mmap(nullptr, kMemory, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::map<char*, size_t> blocks;
  int contexts = 0;
  std::set<void*> streams;  // That have been given work.
  std::set<int> precisions;
  size_t bytes_moved = 0;

  const Kernel* kernel = nullptr;
  void** arguments = nullptr;
  ucontext_t launcher{};
  std::array<ucontext_t, kMostLanes> lanes{};
  unsigned finished = 0;
};

State& state() {
  static auto* const only = new State();
  return *only;
}

// Outside a call, the host crashes if it touches the device's memory.
struct Working {
  explicit Working(void* stream) {
    state().streams.insert(stream);
    mprotect(state().memory, kMemory, PROT_READ | PROT_WRITE);
  }
  Working(const Working&) = delete;
  ~Working() { mprotect(state().memory, kMemory, PROT_NONE); }
};

bool MayReach(const void* start, size_t bytes) {
  char* const first = static_cast<char*>(const_cast<void*>(start));
  const auto after = state().blocks.upper_bound(first);
  return state().contexts > 0 && after != state().blocks.begin() &&
         first + bytes <= std::prev(after)->first + std::prev(after)->second;
}

char* Allocate(size_t bytes) {
  char* start = state().memory;
  for (const auto& [block, size] : state().blocks) {
    if (start + bytes <= block) break;
    start = block + (size + 255) / 256 * 256;
  }
  if (bytes > kMemory - static_cast<size_t>(start - state().memory)) return nullptr;
  state().blocks[start] = bytes;
  return start;
}

CUresult Copy(void* to, const void* from, size_t bytes, CUdeviceptr device, CUstream stream) {
  if (!MayReach(reinterpret_cast<void*>(device), bytes)) return CUDA_ERROR_INVALID_VALUE;
  const Working working(stream);
  std::memcpy(to, from, bytes);
  state().bytes_moved += bytes;
  return CUDA_SUCCESS;
}

void Barrier() { swapcontext(&state().lanes[*state().kernel->lane], &state().launcher); }

// Each lane is a coroutine, and they take turns from one barrier to the next.
bool RunGroup(unsigned lanes) {
  static std::vector<std::array<char, 1 << 15>> stacks(kMostLanes);
  State& s = state();
  for (unsigned lane = 0; lane < lanes; ++lane) {
    getcontext(&s.lanes[lane]);
    s.lanes[lane].uc_stack = {.ss_sp = stacks[lane].data(), .ss_size = stacks[lane].size()};
    s.lanes[lane].uc_link = &s.launcher;
    makecontext(
        &s.lanes[lane],
        [] {
          state().kernel->run(state().arguments);
          ++state().finished;
        },
        0);
  }
  for (s.finished = 0; s.finished == 0;) {
    for (*s.kernel->lane = 0; *s.kernel->lane < lanes; ++*s.kernel->lane)
      swapcontext(&s.launcher, &s.lanes[*s.kernel->lane]);
  }
  return s.finished == lanes;  // Or else only some reached a barrier.
}

// A batch of column-major matrices, as they are once they have been transposed or not.
struct Matrices {
  size_t Index(int64_t batch, int64_t row, int64_t column) const {
    return batch * stride + (form == CUBLAS_OP_N ? row + column * pitch : column + row * pitch);
  }

  bool Holds(int batch, int rows, int columns) const {
    const size_t size = type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2;
    return pitch >= (form == CUBLAS_OP_N ? rows : columns) &&
           MayReach(data, (Index(batch - 1, rows - 1, columns - 1) + 1) * size);
  }

  double At(size_t index) const {
    if (type == CUDA_R_64F) return static_cast<const double*>(data)[index];
    if (type == CUDA_R_32F) return static_cast<const float*>(data)[index];
    const uint32_t bits = static_cast<const uint16_t*>(data)[index];
    if (type == CUDA_R_16BF) return std::bit_cast<float>(bits << 16);
    return type == CUDA_R_16F
               ? std::bit_cast<float>((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * 0x1p112
               : NAN;
  }

  const void* data;
  cudaDataType type;
  int pitch;
  int64_t stride;
  cublasOperation_t form = CUBLAS_OP_N;
};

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
  return *context = reinterpret_cast<CUcontext>(&state()), CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) {
  return ++state().contexts, context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxPopCurrent(CUcontext*) { return --state().contexts, CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream) {
  return state().contexts > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuMemAlloc(CUdeviceptr* block, size_t bytes) {
  if (state().contexts == 0 || bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  *block = reinterpret_cast<CUdeviceptr>(Allocate(bytes));
  return *block != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemFree(CUdeviceptr block) {
  return state().blocks.erase(reinterpret_cast<char*>(block)) == 1 ? CUDA_SUCCESS
                                                                   : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return Copy(reinterpret_cast<void*>(to), from, bytes, to, stream);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Copy(to, reinterpret_cast<void*>(from), bytes, from, stream);
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream stream) {
  return to % 4 != 0 ? CUDA_ERROR_INVALID_VALUE
                     : cuMemcpyHtoDAsync(to, std::vector(count, word).data(), 4 * count, stream);
}

// The image is the source. The folder in MOCK_CUDA_FOLDER takes the files.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const std::string source = static_cast<const char*>(image);
  const std::string stem = std::filesystem::path(std::getenv("MOCK_CUDA_FOLDER")) /
                           std::to_string(std::hash<std::string>()(source));
  std::ofstream file(stem + ".cc");
  file << kBuiltIns << source;
  const std::regex kernel(R"(KERNEL (\w+)\()");
  for (std::sregex_iterator match(source.begin(), source.end(), kernel);
       match != std::sregex_iterator(); ++match) {
    file << match->format("extern \"C\" void run_$1(void** places) { Call($1, places); }\n");
  }
  file.close();
  const std::string command =
      "c++ -std=c++17 -w -shared -fPIC '" + stem + ".cc' -o '" + stem + ".so'";
  if (state().contexts == 0 || std::system(command.c_str()) != 0)
    return CUDA_ERROR_INVALID_IMAGE;  // NOLINT(*-command-processor, cert-env33-c)
  *module = static_cast<CUmodule>(dlopen((stem + ".so").c_str(), RTLD_NOW));
  *static_cast<void (**)()>(dlsym(*module, "__syncthreads")) = Barrier;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  void* const run = dlsym(module, (std::string("run_") + name).c_str());
  if (!run) return CUDA_ERROR_NOT_FOUND;
  *function = reinterpret_cast<CUfunction>(new Kernel{
      reinterpret_cast<void (*)(void**)>(run), static_cast<unsigned*>(dlsym(module, "blockIdx")),
      static_cast<unsigned*>(dlsym(module, "threadIdx"))});
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned groups, unsigned grid_y, unsigned grid_z,
                        unsigned lanes, unsigned block_y, unsigned block_z, unsigned,
                        CUstream stream, void** arguments, void** extra) {
  const bool is_plain = grid_y * grid_z * block_y * block_z == 1 && !extra;
  if (state().contexts == 0 || !is_plain || groups == 0 || lanes > kMostLanes)
    return CUDA_ERROR_INVALID_VALUE;
  const Working working(stream);
  const Kernel* kernel = state().kernel = reinterpret_cast<const Kernel*>(function);
  state().arguments = arguments;
  for (*kernel->group = 0; *kernel->group < groups; ++*kernel->group) {
    if (!RunGroup(lanes)) return CUDA_ERROR_LAUNCH_FAILED;
  }
  return CUDA_SUCCESS;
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
nvrtcResult nvrtcCompileProgram(nvrtcProgram, int, const char* const*) { return NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* bytes) {
  return *bytes = SourceOf(program).size(), NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
  return SourceOf(program).copy(image, std::string::npos), NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetPTXSize(nvrtcProgram, size_t*) { return NVRTC_ERROR_INVALID_PROGRAM; }
nvrtcResult nvrtcGetPTX(nvrtcProgram, char*) { return NVRTC_ERROR_INVALID_PROGRAM; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t*) { return NVRTC_ERROR_INVALID_PROGRAM; }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char*) { return NVRTC_ERROR_INVALID_PROGRAM; }

// A handle holds its stream.
const char* cublasGetStatusString(cublasStatus_t) { return "refused by the mock"; }
cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return *handle = reinterpret_cast<cublasHandle_t>(new void*()), CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return *reinterpret_cast<void**>(handle) = stream, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t a_form, cublasOperation_t b_form, int m, int n, int k,
    const void* alpha, const void* a_data, cudaDataType a_type, int a_pitch,
    long long a_stride,  // NOLINT(google-runtime-int)
    const void* b_data, cudaDataType b_type, int b_pitch,
    long long b_stride,  // NOLINT(google-runtime-int)
    const void* beta, void* c_data, cudaDataType c_type, int c_pitch,
    long long c_stride,  // NOLINT(google-runtime-int)
    int batches, cublasComputeType_t precision, cublasGemmAlgo_t algorithm) {
  const Matrices a = {a_data, a_type, a_pitch, a_stride, a_form},
                 b = {b_data, b_type, b_pitch, b_stride, b_form},
                 c = {c_data, c_type, c_pitch, c_stride};
  const bool is_double = a_type == CUDA_R_64F;
  const bool is_allowed = precision == (is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F) ||
                          (precision == CUBLAS_COMPUTE_32F_FAST_TF32 && a_type == CUDA_R_32F);
  if (!is_allowed || a_type != b_type || c_type != (is_double ? CUDA_R_64F : CUDA_R_32F) ||
      algorithm != CUBLAS_GEMM_DEFAULT)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  const auto scalar = [&](const void* number) { return Matrices{number, c_type, 1, 0}.At(0); };
  if (!a.Holds(batches, m, k) || !b.Holds(batches, k, n) || !c.Holds(batches, m, n) ||
      scalar(beta) != 0)
    return CUBLAS_STATUS_INVALID_VALUE;
  state().precisions.insert(precision == CUBLAS_COMPUTE_32F_FAST_TF32 ? 19
                            : is_double                               ? 64
                            : a_type == CUDA_R_32F                    ? 32
                                                                      : 16);
  const Working working(*reinterpret_cast<void**>(handle));
  for (int i = 0; i < batches * m * n; ++i) {
    const int batch = i / (m * n), row = i % m, column = i / m % n;
    double sum = 0;
    for (int j = 0; j < k; ++j)
      sum += scalar(alpha) * a.At(a.Index(batch, row, j)) * b.At(b.Index(batch, j, column));
    if (is_double) {
      static_cast<double*>(c_data)[c.Index(batch, row, column)] = sum;
    } else {
      static_cast<float*>(c_data)[c.Index(batch, row, column)] = static_cast<float>(sum);
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

// What the tests ask: how much has been copied, and what has been used since they last asked.
size_t mock_bytes_moved() { return state().bytes_moved; }
bool mock_multiplied_with_bits(int bits) { return state().precisions.erase(bits) == 1; }
bool mock_used_only_stream(size_t stream) {
  return std::exchange(state().streams, {}) == std::set{reinterpret_cast<void*>(stream)};
}
size_t mock_blocks() { return state().blocks.size(); }

// In torch's place: its allocator, and a current stream of 5.
const DLPackExchangeAPI* mock_exchange() {
  static const DLPackExchangeAPI table = {
      .header = {.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}},
      .managed_tensor_allocator =
          [](DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
             void (*fail)(void*, const char*, const char*)) {
            void* const block = Allocate(prototype->shape[0]);
            if (!block) return fail(context, "MemoryError", "the tenant is out of memory"), -1;
            const auto release = [](DLManagedTensorVersioned* self) {
              state().blocks.erase(static_cast<char*>(self->dl_tensor.data));
              delete self;
            };
            return *out = new DLManagedTensorVersioned{.deleter = release,
                                                       .dl_tensor = {.data = block}},
                   0;
          },
      .current_work_stream = [](DLDeviceType, int32_t,
                                void** stream) { return *stream = reinterpret_cast<void*>(5), 0; },
  };
  return &table;
}

}  // extern "C"
// NOLINTEND(performance-no-int-to-ptr, readability-identifier-naming,
// readability-inconsistent-declaration-parameter-name)

#endif
