// Matrix products on an OpenCL device, by CLBlast.
#pragma once

#include <mutex>

#include "training_ops/gpu/driver.h"
#include "training_ops/gpu/opencl/api.h"

namespace ortt::gpu {

class ClBlast {
 public:
  void Multiply(cl_command_queue queue, const Multiplication& sizes, Place a, Place b, Place c);

 private:
  // Each routine's first arguments are the layout, whether a and b are transposed, and m, n and k.
  // A matrix is passed as a buffer, an offset, a leading dimension and, in a batch, a stride. All
  // three numbers count elements.
  template <typename T>
  struct Routines {
    Routines(const Library& library, const char* one_name, const char* batch_name,
             const char* scratch_name)
        : one(library, one_name), batch(library, batch_name), scratch(library, scratch_name) {}

    Function<int(int, int, int, size_t, size_t, size_t, T alpha, cl_mem, size_t, size_t, cl_mem,
                 size_t, size_t, T beta, cl_mem, size_t, size_t, cl_command_queue*, cl_event*)>
        one;
    Function<int(int, int, int, size_t, size_t, size_t, T alpha, cl_mem, size_t, size_t, size_t,
                 cl_mem, size_t, size_t, size_t, T beta, cl_mem, size_t, size_t, size_t,
                 size_t count, cl_command_queue*, cl_event*)>
        batch;
    // This query takes only the offset and the leading dimension of each matrix.
    Function<int(int, int, int, size_t, size_t, size_t, size_t, size_t, size_t, size_t, size_t,
                 size_t, cl_command_queue*, size_t* bytes)>
        scratch;
  };

  Library library_{"the opencl provider needs CLBlast (Debian's libclblast1)",
                   {"libclblast.so.1", "libclblast.so"}};
  Routines<float> of_floats_{library_, "CLBlastSgemm", "CLBlastSgemmStridedBatched",
                             "CLBlastSGemmTempBufferSize"};
  Routines<double> of_doubles_{library_, "CLBlastDgemm", "CLBlastDgemmStridedBatched",
                               "CLBlastDGemmTempBufferSize"};
  std::mutex mutex_;
};

}  // namespace ortt::gpu
