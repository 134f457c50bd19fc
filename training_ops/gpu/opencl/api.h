// The functions of OpenCL that the driver uses.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include "core/base/error.h"
#include "core/tensor/allocator.h"
#include "training_ops/gpu/library.h"

namespace ortt::gpu {

// NOLINTBEGIN(readability-identifier-naming)
struct OpenClApi {
  Library library{"the opencl provider needs an OpenCL loader (Debian's ocl-icd-libopencl1)",
                  {"libOpenCL.so.1", "libOpenCL.so"}};

#define ORTT_LOAD(name) \
  Function<decltype(::name)> name { library, #name }  // NOLINT(bugprone-macro-parentheses)
  ORTT_LOAD(clGetPlatformIDs);
  ORTT_LOAD(clGetDeviceIDs);
  ORTT_LOAD(clGetDeviceInfo);
  ORTT_LOAD(clCreateContext);
  ORTT_LOAD(clCreateCommandQueue);
  ORTT_LOAD(clCreateBuffer);
  ORTT_LOAD(clReleaseMemObject);
  ORTT_LOAD(clEnqueueWriteBuffer);
  ORTT_LOAD(clEnqueueReadBuffer);
  ORTT_LOAD(clEnqueueFillBuffer);
  ORTT_LOAD(clWaitForEvents);
  ORTT_LOAD(clReleaseEvent);
  ORTT_LOAD(clCreateProgramWithSource);
  ORTT_LOAD(clBuildProgram);
  ORTT_LOAD(clGetProgramBuildInfo);
  ORTT_LOAD(clCreateKernel);
  ORTT_LOAD(clGetKernelWorkGroupInfo);
  ORTT_LOAD(clSetKernelArg);
  ORTT_LOAD(clEnqueueNDRangeKernel);
  ORTT_LOAD(clFinish);
#undef ORTT_LOAD
};
// NOLINTEND(readability-identifier-naming)

// The start of a tensor: a buffer, and an offset into it.
struct Place {
  cl_mem buffer;
  cl_long offset;  // In bytes.
};

inline bool IsOutOfMemory(cl_int status) {
  return status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_HOST_MEMORY ||
         status == CL_INVALID_BUFFER_SIZE;
}

// Many drivers allocate a buffer's memory on its first use, so any call may run out of memory.
inline void Check(const char* function, cl_int status) {
  if (IsOutOfMemory(status))
    throw OutOfMemory(Format("the OpenCL device is out of memory in {}", function));
  ORTT_CHECK(status == CL_SUCCESS, "{} failed with the OpenCL status {}", function, status);
}

template <typename Signature, typename... Args>
void Do(const Function<Signature>& function, Args... args) {
  Check(function.name(), function(args...));
}

}  // namespace ortt::gpu
