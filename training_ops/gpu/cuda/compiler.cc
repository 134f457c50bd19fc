#include "training_ops/gpu/cuda/compiler.h"

#include <algorithm>
#include <memory>

#include "core/base/error.h"

namespace ortt::gpu {
namespace {

// The launch bound keeps room for two work-groups on each multiprocessor.
constexpr const char* kDialect = R"(
#define KERNEL extern "C" __global__ void __launch_bounds__(LANES, 2)
#define FUNCTION static __device__ inline
#define GLOBAL
#define LOCAL __shared__
#define PARAMETER(name) char* name##_address
#define ADDRESS(name) name##_address
#define GROUP_IN_LAUNCH blockIdx.x
#define LANE ((I)threadIdx.x)
#define BARRIER __syncthreads()
#define GLOBAL_BARRIER __syncthreads()
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// Lanes of one warp exchange their values directly, and warps do so through shared memory.
#define COMBINE_TEAM(value, COMBINE, shared, step)                                  \
  ROLLED for (I reach = step; reach < step * along && reach < 32; reach *= 2) {     \
    const auto partner = __shfl_xor_sync(0xFFFFFFFFu, value, (int)reach);           \
    value = COMBINE(value, partner);                                                \
  }                                                                                 \
  if (along > 1 && step * along > 32) {                                             \
    const I gap = step > 32 ? step : 32;                                            \
    const I leader = (LANE & -(step * along)) + (LANE & (step - 1));                \
    shared[LANE] = value;                                                           \
    BARRIER;                                                                        \
    value = shared[leader];                                                         \
    ROLLED for (I reach = gap; reach < step * along; reach += gap)                  \
      value = COMBINE(value, shared[leader + reach]);                               \
    BARRIER;                                                                        \
  }

#if __CUDA_ARCH__ >= 800
#define CONVERTS_HALVES
FUNCTION float From_float16(unsigned short x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
FUNCTION unsigned short To_float16(float x) { unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
FUNCTION unsigned short To_bfloat16(float x) { unsigned short y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
#endif

// What a shared launch needs.
template <int kAddresses, int kWords> struct Table { char* addresses[kAddresses]; unsigned words[kWords]; };
FUNCTION double DoubleOf(unsigned long bits) { union { unsigned long bits; double number; } x = {bits}; return x.number; }
)";

}  // namespace

template <typename Signature, typename... Args>
void CudaCompiler::Do(const Function<Signature>& function, Args... args) const {
  const int status = function(args...);
  ORTT_CHECK(status == 0, "{} failed: {}", function.name(), api_.explain(status));
}

std::string CudaCompiler::Fetch(const NvrtcApi::Result& result, void* program) const {
  size_t bytes = 0;
  Do(result.size, program, &bytes);
  std::string contents(bytes, '\0');
  Do(result.get, program, contents.data());
  return contents;
}

int CudaCompiler::ArchitectureFor(int capability) const {
  int count = 0;
  Do(api_.count_architectures, &count);
  std::vector<int> known(count);
  Do(api_.get_architectures, known.data());
  std::erase_if(known, [&](int architecture) { return architecture > capability; });
  if (known.empty()) {
    Fail<ErrorKind::kUnsupported>("this NVRTC is too new for a card of compute capability {}.{}",
                                  capability / 10, capability % 10);
  }
  return std::ranges::max(known);
}

std::string CudaCompiler::Compile(const std::string& source, int capability,
                                  std::string* report) const {
  const int architecture = ArchitectureFor(capability);
  const bool is_exact = architecture == capability;
  const std::string target =
      Format("--gpu-architecture={}_{}", is_exact ? "sm" : "compute", architecture);
  // No fused multiply-add, so that results are rounded as on the CPU.
  std::vector options = {target.c_str(), "--fmad=false", "--disable-warnings"};
  if (report) options.push_back("--ptxas-options=--verbose");
  void* program = nullptr;
  Do(api_.create, &program, (kDialect + source).c_str(), "kernels.cu", 0, nullptr, nullptr);
  const std::shared_ptr<void> owner(program, [this](void* held) { api_.destroy(&held); });
  const int status = api_.compile(program, static_cast<int>(options.size()), options.data());
  ORTT_CHECK(status == 0, "NVRTC refused a generated kernel ({}): {}", api_.explain(status),
             Fetch(api_.log, program));
  if (report) *report = Fetch(api_.log, program);
  return Fetch(is_exact ? api_.cubin : api_.ptx, program);
}

}  // namespace ortt::gpu
