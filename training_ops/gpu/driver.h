// The interface that the GPU provider needs from CUDA or OpenCL. Every method is thread-safe.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/tensor/device_memory.h"

namespace ortt::gpu {

// A lane is one thread of a work-group (a block, in CUDA's terms). A group has this many, unless
// the device allows a kernel fewer.
inline constexpr int64_t kLanes = 256;

// A kernel's argument: a device address, a scalar that is `bytes` bytes wide, or a struct.
struct Argument {
  uint64_t bits = 0;
  int bytes = 8;
  bool is_address = false;
  const void* contents = nullptr;  // Those of a struct, which only a shared launch has.
};

// A batch of row-major matrices, or of column-major ones if `is_transposed`. `pitch` is the leading
// dimension.
struct Matrices {
  int64_t pitch = 0;
  int64_t batch_stride = 0;
  bool is_transposed = false;

  Matrices Transposed() const { return {pitch, batch_stride, !is_transposed}; }
};

// c[m, n] = a[m, k] * b[k, n]. Each size and pitch fits 32 bits, and c is not transposed.
struct Multiplication {
  DType dtype = DType::kFloat32;  // The type of a and b.
  int64_t batch = 1, m = 0, n = 0, k = 0;
  Matrices a, b, c;
  bool rounds = false;  // Whether a product of halves has their type. If not, it is float32.
};

// The memory of a Multiplication. One matrix of halves that it rounds may have a bias, which is
// added to each row first, and which needs a workspace.
struct Factors {
  const void *a, *b;
  void* c;
  const void* bias = nullptr;
  void* workspace = nullptr;
};
inline constexpr int64_t kBlasWorkspaceBytes = 1 << 20;

struct Capabilities {
  std::string provider;
  bool has_doubles = true;
  bool multiplies_halves = false;
  int64_t argument_bytes = 0;    // The limit on a kernel's arguments. An address counts as 16.
  int64_t lanes = kLanes;        // The size of the largest work-group, a power of two.
  bool shares_launches = false;  // Whether a kernel can take a struct that holds addresses.
};

class Driver : public DeviceMemory {
 public:
  virtual Capabilities capabilities() const = 0;

  // Compiles `source`, which is in the dialect. Returns a handle for each kernel in `names`. A
  // handle is null if the device cannot run that kernel in work-groups of `lanes` threads.
  virtual std::vector<void*> Compile(const std::string& source, std::span<const std::string> names,
                                     int64_t lanes) = 0;

  // These two queue the work, and return without waiting for it.
  virtual void Launch(void* kernel, int64_t groups, int64_t lanes,
                      std::span<const Argument> arguments) = 0;
  virtual void Multiply(const Multiplication& sizes, const Factors& memory) = 0;
};

}  // namespace ortt::gpu
