// All that the GPU provider asks of CUDA or OpenCL. Any thread may call any of it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/tensor/device_memory.h"

namespace ortt::gpu {

// The threads in a work-group, unless the device allows a kernel fewer.
inline constexpr int64_t kLanes = 256;

// One of a kernel's: a device address, or a number of `bytes` bytes.
struct Argument {
  uint64_t bits = 0;
  int bytes = 8;
  bool is_address = false;
};

// A batch of matrices whose rows are contiguous; or whose columns are, if it `is_transposed`.
struct Matrices {
  int64_t pitch = 0;
  int64_t batch_stride = 0;
  bool is_transposed = false;

  Matrices Transposed() const { return {pitch, batch_stride, !is_transposed}; }
};

// c[m, n] = a[m, k] * b[k, n]. Each size and pitch fits 32 bits, and c is not transposed.
struct Multiplication {
  DType dtype = DType::kFloat32;  // Of a and b. For a half type, c is float32.
  int64_t batch = 1, m = 0, n = 0, k = 0;
  Matrices a, b, c;
};

struct Capabilities {
  std::string provider;
  bool has_doubles = true;
  bool multiplies_halves = false;
  int64_t argument_bytes = 0;  // The most that a kernel may take, with 16 for each address.
  int64_t lanes = kLanes;      // In the largest work-group: a power of two.
};

class Driver : public DeviceMemory {
 public:
  virtual Capabilities capabilities() const = 0;

  // `source` is in the dialect. Returns a handle for each of its kernels' `names`, or null for
  // one that the device cannot run in work-groups of `lanes`.
  virtual std::vector<void*> Compile(const std::string& source, std::span<const std::string> names,
                                     int64_t lanes) = 0;

  // Both queue the work and return.
  virtual void Launch(void* kernel, int64_t groups, int64_t lanes,
                      std::span<const Argument> arguments) = 0;
  virtual void Multiply(const Multiplication& sizes, const void* a, const void* b, void* c) = 0;
};

}  // namespace ortt::gpu
