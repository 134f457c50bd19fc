// The functions that we call in the CUDA driver, NVRTC, cuBLAS and cuBLASLt. They are declared here
// so that building needs no CUDA toolkit. Handles are declared as void*, and enumerations as int.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "training_ops/gpu/library.h"

namespace ortt::gpu {

// The file names to try for a library of the toolkit. `name` is, for example, "nvrtc".
std::vector<std::string> ToolkitFiles(const std::string& name);

struct CudaApi {
  static constexpr int kOutOfMemory = 2;
  static constexpr int kMostLanes = 0, kLocalBytes = 3;  // Attributes of a kernel.
  static constexpr int kMajorCapability = 75, kMinorCapability = 76;
  static constexpr int kNonBlockingStream = 1, kUntimedEvent = 2, kRelaxedCapture = 2;

  Library library{"the cuda provider needs NVIDIA's driver", {"libcuda.so.1"}};
  Function<int(unsigned flags)> init{library, "cuInit"};
  Function<int(int status, const char** text)> explain{library, "cuGetErrorString"};
  Function<int(int* device, int ordinal)> get_device{library, "cuDeviceGet"};
  Function<int(int* value, int attribute, int device)> get_attribute{library,
                                                                     "cuDeviceGetAttribute"};
  Function<int(void** context, int device)> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Function<int(void* context)> push_context{library, "cuCtxPushCurrent_v2"};
  Function<int(void** context)> pop_context{library, "cuCtxPopCurrent_v2"};
  Function<int(uint64_t* block, size_t bytes)> allocate{library, "cuMemAlloc_v2"};
  Function<int(uint64_t block)> free{library, "cuMemFree_v2"};
  Function<int(uint64_t to, unsigned word, size_t count, void* stream)> fill{library,
                                                                             "cuMemsetD32Async"};
  Function<int(uint64_t to, const void* from, size_t bytes, void* stream)> write{
      library, "cuMemcpyHtoDAsync_v2"};
  Function<int(void* to, uint64_t from, size_t bytes, void* stream)> read{library,
                                                                          "cuMemcpyDtoHAsync_v2"};
  Function<int(void* stream)> synchronize{library, "cuStreamSynchronize"};
  Function<int(void** module, const void* image)> load_module{library, "cuModuleLoadData"};
  Function<int(void** kernel, void* module, const char* name)> get_kernel{library,
                                                                          "cuModuleGetFunction"};
  Function<int(int* value, int attribute, void* kernel)> ask_kernel{library, "cuFuncGetAttribute"};
  // The unsigned arguments are the grid's three sizes, the block's three sizes, and the bytes of
  // dynamic shared memory.
  Function<int(void* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
               void* stream, void** arguments, void** extra)>
      launch{library, "cuLaunchKernel"};

  Function<int(void** block, size_t bytes, unsigned flags)> allocate_pinned{library,
                                                                            "cuMemHostAlloc"};
  Function<int(void** event, unsigned flags)> create_event{library, "cuEventCreate"};
  Function<int(void* event, void* stream)> record_event{library, "cuEventRecord"};
  Function<int(void* event)> await_event{library, "cuEventSynchronize"};

  Function<int(void** stream, unsigned flags)> create_stream{library, "cuStreamCreate"};
  Function<int(void* stream, int mode)> begin_capture{library, "cuStreamBeginCapture_v2"};
  Function<int(void* stream, void** graph)> end_capture{library, "cuStreamEndCapture"};
  Function<int(void** runnable, void* graph, uint64_t flags)> instantiate_graph{
      library, "cuGraphInstantiateWithFlags"};
  Function<int(void* runnable, void* stream)> launch_graph{library, "cuGraphLaunch"};
  Function<int(void* graph)> destroy_graph{library, "cuGraphDestroy"};
  Function<int(void* runnable)> destroy_runnable{library, "cuGraphExecDestroy"};
};

struct NvrtcApi {
  Library library{"the cuda provider needs NVRTC, from the CUDA toolkit 12 or 13",
                  ToolkitFiles("nvrtc")};
  Function<const char*(int status)> explain{library, "nvrtcGetErrorString"};
  Function<int(int* count)> count_architectures{library, "nvrtcGetNumSupportedArchs"};
  Function<int(int* list)> get_architectures{library, "nvrtcGetSupportedArchs"};
  Function<int(void** program, const char* source, const char* name, int headers,
               const char* const* texts, const char* const* names)>
      create{library, "nvrtcCreateProgram"};
  Function<int(void** program)> destroy{library, "nvrtcDestroyProgram"};
  Function<int(void* program, int count, const char* const* options)> compile{
      library, "nvrtcCompileProgram"};

  struct Result {
    Function<int(void* program, size_t* bytes)> size;
    Function<int(void* program, char* contents)> get;
  };
  Result log = {{library, "nvrtcGetProgramLogSize"}, {library, "nvrtcGetProgramLog"}};
  Result cubin = {{library, "nvrtcGetCUBINSize"}, {library, "nvrtcGetCUBIN"}};
  Result ptx = {{library, "nvrtcGetPTXSize"}, {library, "nvrtcGetPTX"}};
};

struct CublasApi {
  static constexpr int kOutOfMemory = 3;
  static constexpr int kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBFloat16 = 14;
  static constexpr int kInFloat32 = 68, kInFloat64 = 70, kInTf32 = 77;
  static constexpr int kAnyAlgorithm = -1;
  static constexpr int kNoSumsInHalves = 16;  // A mode.

  Library library{"the cuda provider needs cuBLAS, from the CUDA toolkit 12 or 13",
                  ToolkitFiles("cublas")};
  Function<const char*(int status)> explain{library, "cublasGetStatusString"};
  Function<int(void** handle)> create{library, "cublasCreate_v2"};
  Function<int(void* handle, void* stream)> set_stream{library, "cublasSetStream_v2"};
  Function<int(void* handle, int mode)> set_mode{library, "cublasSetMathMode"};
  // Each matrix is passed as an address, a type, a leading dimension and a batch stride.
  Function<int(void* handle, int transposes_a, int transposes_b, int m, int n, int k,
               const void* alpha, const void*, int, int, int64_t, const void*, int, int, int64_t,
               const void* beta, void*, int, int, int64_t, int batch, int precision, int algorithm)>
      gemm{library, "cublasGemmStridedBatchedEx"};
};

struct CublasLtApi {
  static constexpr int kTransposesFirst = 3, kTransposesSecond = 4, kEpilogue = 7, kBias = 8;
  static constexpr int kAddsBias = 4;  // An epilogue.
  static constexpr int kWorkspaceBytes = 1, kReductions = 3;
  static constexpr int kReducesInFloat32 = 2;
  static constexpr std::array kAlignments = {5, 6, 7, 8};

  struct Choice {
    std::array<uint64_t, 8> algorithm{};
    std::array<uint64_t, 4> remarks{};
  };
  using Setter = Function<int(void* descriptor, int attribute, const void* value, size_t bytes)>;

  Library library{"the cuda provider needs cuBLASLt, from the CUDA toolkit 12 or 13",
                  ToolkitFiles("cublasLt")};
  Function<int(void** handle)> create{library, "cublasLtCreate"};
  Function<int(void** product, int precision, int scalar_type)> create_product{
      library, "cublasLtMatmulDescCreate"};
  Setter set_product{library, "cublasLtMatmulDescSetAttribute"};
  Function<int(void*)> destroy_product{library, "cublasLtMatmulDescDestroy"};
  Function<int(void** layout, int type, uint64_t rows, uint64_t columns, int64_t pitch)>
      create_layout{library, "cublasLtMatrixLayoutCreate"};
  Function<int(void*)> destroy_layout{library, "cublasLtMatrixLayoutDestroy"};
  Function<int(void** wishes)> create_wishes{library, "cublasLtMatmulPreferenceCreate"};
  Setter set_wishes{library, "cublasLtMatmulPreferenceSetAttribute"};
  Function<int(void*)> destroy_wishes{library, "cublasLtMatmulPreferenceDestroy"};
  // The unnamed arguments are the layouts of the two factors, the addend and the result.
  Function<int(void* handle, void* product, void*, void*, void*, void*, void* wishes, int wanted,
               Choice* choices, int* count)>
      choose{library, "cublasLtMatmulAlgoGetHeuristic"};
  // Each matrix is passed as an address and a layout.
  Function<int(void* handle, void* product, const void* alpha, const void*, void*, const void*,
               void*, const void* beta, const void*, void*, void*, void*, const void* algorithm,
               void* workspace, size_t bytes, void* stream)>
      multiply{library, "cublasLtMatmul"};
};

}  // namespace ortt::gpu
