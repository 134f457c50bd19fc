// The functions that we call in the CUDA driver, NVRTC and cuBLAS. They are declared here so that
// building needs no CUDA toolkit. Handles are declared as void*, and enumerations as int.
#pragma once

#include <cstddef>
#include <cstdint>

#include "training_ops/gpu/library.h"

namespace ortt::gpu {

// The file names to try for a library of the toolkit. `name` is "nvrtc" or "cublas".
std::vector<std::string> ToolkitFiles(const std::string& name);

struct CudaApi {
  static constexpr int kOutOfMemory = 2;
  static constexpr int kMostLanes = 0;  // An attribute of a kernel.
  static constexpr int kMajorCapability = 75, kMinorCapability = 76;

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

  Library library{"the cuda provider needs cuBLAS, from the CUDA toolkit 12 or 13",
                  ToolkitFiles("cublas")};
  Function<const char*(int status)> explain{library, "cublasGetStatusString"};
  Function<int(void** handle)> create{library, "cublasCreate_v2"};
  Function<int(void* handle, void* stream)> set_stream{library, "cublasSetStream_v2"};
  // Each matrix is passed as an address, a type, a leading dimension and a batch stride.
  Function<int(void* handle, int transposes_a, int transposes_b, int m, int n, int k,
               const void* alpha, const void*, int, int, int64_t, const void*, int, int, int64_t,
               const void* beta, void*, int, int, int64_t, int batch, int precision, int algorithm)>
      gemm{library, "cublasGemmStridedBatchedEx"};
};

}  // namespace ortt::gpu
