// NVIDIA's driver and NVRTC, as our provider calls them. Nothing is compiled.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nvrtc.h>

#include <string>

#include "test/counting_cuda/tally.h"
#include "test/mock_cuda/card.h"

// NOLINTBEGIN(performance-no-int-to-ptr, readability-identifier-naming)
namespace ortt::counting {
namespace {

void* Pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }
CUresult Status(bool is_done) { return is_done ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

}  // namespace

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) {
  return *text = "refused by the counting card", CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = 0, Status(ordinal == 0); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  // The driver and the runtime give each attribute the same number.
  return Status(cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), device) ==
                cudaSuccess);
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return *context = reinterpret_cast<CUcontext>(1), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* is_active) {
  return *is_active = 1, CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) { return cuDevicePrimaryCtxRetain(context, 0); }
CUresult cuCtxPushCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return CUDA_SUCCESS; }

CUresult cuMemAlloc(CUdeviceptr* block, size_t bytes) {
  *block = mock::Locked()->Allocate(bytes);
  return *block != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemFree(CUdeviceptr block) { return Status(mock::Locked()->Free(block)); }
CUresult cuMemHostAlloc(void** block, size_t bytes, unsigned) {
  return *block = AllocatePinned(bytes), CUDA_SUCCESS;
}
CUresult cuMemFreeHost(void* block) { return FreePinned(block), CUDA_SUCCESS; }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream) {
  return Status(Copy(Pointer(to), from, bytes, Direction::kToDevice));
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream) {
  return Status(Copy(to, Pointer(from), bytes, Direction::kToHost));
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  return Status(Copy(Pointer(to), Pointer(from), bytes, Direction::kOnDevice));
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream) {
  return Status(Fill(Pointer(to), {reinterpret_cast<const char*>(&word), sizeof(word)}, count));
}

CUresult cuStreamSynchronize(CUstream) { return WaitForAll(), CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return Status(cudaEventCreateWithFlags(event, flags) == cudaSuccess);
}
CUresult cuEventDestroy(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream) { return Record(event), CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent event) { return WaitFor(event), CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent event) {
  return IsFinished(event) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

// A graph would hide its launches, so the provider finds these but cannot use them.
CUresult cuStreamCreate(CUstream*, unsigned) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuStreamBeginCapture(CUstream, CUstreamCaptureMode) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuStreamEndCapture(CUstream, CUgraph*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuGraphInstantiateWithFlags(CUgraphExec*, CUgraph, unsigned long long) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuGraphLaunch(CUgraphExec, CUstream) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuGraphDestroy(CUgraph) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuGraphExecDestroy(CUgraphExec) { return CUDA_ERROR_NOT_SUPPORTED; }

// A kernel's handle holds its name, less the hash at the end.
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return *module = reinterpret_cast<CUmodule>(1), CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  const std::string_view whole = name;
  *function = reinterpret_cast<CUfunction>(new std::string(whole.substr(0, whole.rfind('_'))));
  return CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  return *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream, void**, void**) {
  return Launch(*reinterpret_cast<const std::string*>(function)), CUDA_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult) { return "refused by the counting card"; }
nvrtcResult nvrtcGetNumSupportedArchs(int* count) { return *count = 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetSupportedArchs(int* list) { return *list = 90, NVRTC_SUCCESS; }
nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char*, const char*, int,
                               const char* const*, const char* const*) {
  return *program = reinterpret_cast<nvrtcProgram>(1), NVRTC_SUCCESS;
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram*) { return NVRTC_SUCCESS; }
nvrtcResult nvrtcCompileProgram(nvrtcProgram, int, const char* const*) { return NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram, size_t* bytes) { return *bytes = 0, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram, char*) { return NVRTC_SUCCESS; }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram, size_t* bytes) { return *bytes = 0, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetPTX(nvrtcProgram, char*) { return NVRTC_SUCCESS; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* bytes) {
  return *bytes = 0, NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char*) { return NVRTC_SUCCESS; }

// Our provider first asks for already loaded copies of NVIDIA's libraries, and gets this one. The
// real dlopen must be a tail call, since the loader searches its caller's run path.
void* dlopen(const char* file, int mode) {
  static const auto real = reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"));
  const std::string_view name = file ? file : "";
  const bool is_ours =
      name == "libnvrtc.so.13" || name == "libcublas.so.13" || name == "libcublasLt.so.13";
  return real(is_ours && (mode & RTLD_NOLOAD) != 0 ? "libcuda.so.1" : file, mode);
}

}  // extern "C"

}  // namespace ortt::counting
// NOLINTEND(performance-no-int-to-ptr, readability-identifier-naming)
