#include "training_ops/gpu/gpu_provider.h"

#include <map>

#include "training_ops/gpu/cuda/cuda_driver.h"
#include "training_ops/gpu/kernels.h"
#include "training_ops/gpu/opencl/opencl_driver.h"
#include "training_ops/passes/fuse_chains.h"
#include "training_ops/passes/fuse_elementwise.h"

namespace ortt {
namespace gpu {
namespace {

KernelTable AllKernels() {
  KernelTable table;
  AddAttentionKernels(table);
  AddElementwiseKernels(table);
  AddGeneratorKernels(table);
  AddIndexingKernels(table);
  AddMatMulKernels(table);
  AddMovementKernels(table);
  AddRecurrentKernels(table);
  AddReductionKernels(table);
  AddSoftmaxKernels(table);
  AddWindowKernels(table);
  return table;
}

class GpuProvider final : public Provider, public Device {
 public:
  explicit GpuProvider(const std::shared_ptr<Driver>& driver)
      : capabilities_(driver->capabilities()), cache_(driver) {}

  std::string_view name() const override { return capabilities_.provider; }
  const Device* device() const override { return this; }
  Allocator& allocator() const override { return cache_.driver(); }
  bool Knows(const std::string& op) const override { return kernels_.contains(op); }
  KernelCache& cache() const { return cache_; }

  bool Takes(const Call& call) const override {
    const auto kernel = kernels_.find(call.op);
    if (kernel == kernels_.end()) return false;
    // Fusion has checked the types and ranks of a chain, and has left any other node to the CPU.
    if (call.op == kFusedElementwise) return call.attributes.Has(kKeptShape);
    const OpDef& def = call.builder->registry().Get(call.op);
    for (int index = 0; index < std::ssize(call.inputs); ++index) {
      const Value input = call[index];
      if (!input || def.IsSizeInput(index)) continue;
      if (input.rank() > kMostAxes || (IsHalf(input.dtype()) && !kernel->second.takes_halves))
        return false;
      if (input.dtype() == DType::kFloat64 && !capabilities_.has_doubles) return false;
    }
    return !kernel->second.takes || kernel->second.takes(call, capabilities_);
  }

  void Optimize(Graph& graph, const Registry& registry) const override {
    OptimizeFor(
        {.multiplies_halves = [&](DType) { return capabilities_.multiplies_halves; },
         .is_gpu = true,
         .takes = [&](const Call& call) { return Takes(call); },
         .can_chain = [&](const Graph& in,
                          const Node& node) { return CanChain(in, node, capabilities_); },
         .can_launch = [&](const Graph& body) { return FitsArguments(body, capabilities_); }},
        graph, registry);
  }

  Kernel Prepare(KernelContext& context) const override {
    return kernels_.at(context.call().op).prepare(context, cache_);
  }

  bool CanJoin(const Kernel& kernel) const override { return IsJoinable(kernel); }
  JointKernel Join(const std::vector<Kernel>& kernels) const override {
    return JoinJobs(cache_, kernels);
  }

  Kernel PrepareCopy(const Layout& from, const Layout& to, int) const override {
    return Copy(cache_, {Operand::Kind::kInput, 0, from}, {Operand::Kind::kOutput, 0, to});
  }

  DynamicKernel PrepareDynamic(const Node& node, const Toolchain&) const override {
    Fail<ErrorKind::kUnsupported>("{} does not run on a GPU", node.op);
  }

 private:
  Capabilities capabilities_;
  mutable KernelCache cache_;
  KernelTable kernels_ = AllKernels();
};

}  // namespace
}  // namespace gpu

std::shared_ptr<const Provider> SharedGpuProvider(const std::string& name, bool allows_tf32) {
  // Never destroyed, because a driver's library may have shut down by then.
  static auto* const providers =
      new std::map<std::pair<std::string, bool>, std::shared_ptr<const Provider>>();
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const bool is_cuda = name == "cuda";
  std::shared_ptr<const Provider>& provider = (*providers)[{name, is_cuda && allows_tf32}];
  if (!provider) {
    provider = std::make_shared<gpu::GpuProvider>(is_cuda ? gpu::OpenCuda(allows_tf32)
                                                          : gpu::OpenOpenCl());
  }
  return provider;
}

std::shared_ptr<const Provider> MakeCudaProvider(int ordinal,
                                                 std::shared_ptr<const gpu::Tenancy> tenancy) {
  return std::make_shared<gpu::GpuProvider>(gpu::OpenCuda(ordinal, std::move(tenancy)));
}

bool HasGpuKernel(const std::string& op) {
  static const gpu::KernelTable table = gpu::AllKernels();
  return table.contains(op);
}

std::vector<std::string> GeneratedKernels(const Provider& provider) {
  const auto* gpu = dynamic_cast<const gpu::GpuProvider*>(&provider);
  return gpu ? gpu->cache().Sources() : std::vector<std::string>();
}

}  // namespace ortt
