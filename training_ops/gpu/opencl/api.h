// The functions of OpenCL and CLBlast that the driver uses.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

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
  ORTT_LOAD(clCreateProgramWithSource);
  ORTT_LOAD(clBuildProgram);
  ORTT_LOAD(clGetProgramBuildInfo);
  ORTT_LOAD(clCreateKernel);
  ORTT_LOAD(clSetKernelArg);
  ORTT_LOAD(clEnqueueNDRangeKernel);
  ORTT_LOAD(clFinish);
#undef ORTT_LOAD
};
// NOLINTEND(readability-identifier-naming)

struct ClBlastApi {
  static constexpr int kRowMajor = 101, kAsItIs = 111, kTransposed = 112;

  // Each matrix is a buffer, and then an offset, a pitch and a batch's stride in elements.
  template <typename T>
  using Gemm =
      Function<int(int layout, int a_form, int b_form, size_t m, size_t n, size_t k, T alpha,
                   cl_mem, size_t, size_t, size_t, cl_mem, size_t, size_t, size_t, T beta, cl_mem,
                   size_t, size_t, size_t, size_t batch, cl_command_queue*, cl_event*)>;

  Library library{"the opencl provider needs CLBlast (Debian's libclblast1)",
                  {"libclblast.so.1", "libclblast.so"}};
  Gemm<float> of_floats{library, "CLBlastSgemmStridedBatched"};
  Gemm<double> of_doubles{library, "CLBlastDgemmStridedBatched"};
};

}  // namespace ortt::gpu
