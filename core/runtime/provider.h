// The interface between the runtime and the code that executes nodes.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "core/graph/registry.h"
#include "core/runtime/sparsity.h"
#include "core/tensor/device_memory.h"

namespace ortt {

class HostCallbacks;
class Profile;

struct RunOptions {
  int threads = 1;
  HostCallbacks* callbacks = nullptr;  // What host nodes call.
  Profile* profile = nullptr;
};

// The memory of one kernel call. An input that is left out is null.
struct KernelArgs {
  void* const* inputs = nullptr;
  void* const* outputs = nullptr;
  std::byte* scratch = nullptr;
  Sparsity* sparsity = nullptr;
  // A kernel that has called SupplyOutputs appends the memory of each output here.
  std::vector<std::shared_ptr<void>>* supplied = nullptr;

  template <typename T = void>
  const T* in(int index) const {
    return static_cast<const T*>(inputs[index]);
  }
  template <typename T = void>
  T* out(int index) const {
    return static_cast<T*>(outputs[index]);
  }
};

// A node prepared for fixed layouts. It keeps no state, so threads may share it.
using Kernel = std::function<void(const KernelArgs&)>;

// Several kernels as one. It is given the arguments of each.
using JointKernel = std::function<void(std::span<const KernelArgs>)>;

// What a device's kernel reports about its data. It is zeros unless the kernel writes to it.
struct Verdict {
  int64_t has_failed = 0;
  int64_t culprit = 0;  // The bad value.
};
using CheckError = std::function<Error(int64_t culprit)>;

// Runs before the kernel, and is given the bytes that are needed of each output. `args` has only
// the inputs that the rule consults, and those are null if they could not be computed so early.
//
// The kernel must write ones to the items that it skips. So every element in memory is either right
// or 1, and it is harmless to multiply it by a weight or a gradient of zero.
using DemandRule = std::function<Demand(const KernelArgs& args, std::span<const Region> outputs)>;

// A node that learns its outputs' shapes as it runs. An input may be absent.
using DynamicKernel = std::function<Tensors(std::span<const Tensor>, const RunOptions&)>;

// What a provider sees of a node, and asks of the planner, while it prepares a kernel.
class KernelContext {
 public:
  virtual ~KernelContext() = default;

  virtual const Call& call() const = 0;
  virtual int threads() const = 0;

  virtual Layout input(int index) const = 0;
  // Has the planner copy the input first, unless it is already dense in `order`.
  virtual Layout RequireOrder(int index, const Dims& order) = 0;
  Layout RequireRowMajor(int index) { return RequireOrder(index, Iota(input(index).rank())); }

  // An output is dense, and row-major unless the kernel chooses another order.
  virtual Layout output(int index) const = 0;
  virtual Layout ChooseOrder(int index, const Dims& order) = 0;
  // The order that would spare the output's readers a copy; empty if they do not care.
  virtual Dims PreferredOrder(int index) const = 0;

  // Declares that the kernel is correct even if the output and the input share memory.
  virtual void AllowInPlace(int output, int input) = 0;

  // Without a rule, a kernel is taken to compute all its outputs and to read all its inputs.
  virtual void SetDemandRule(DemandRule rule, std::vector<int> consulted) = 0;

  // Reserves working memory, and returns its offset from KernelArgs::scratch.
  virtual int64_t Scratch(int64_t bytes) = 0;

  // Declares that the kernel allocates its outputs itself, with the layouts that it has chosen.
  virtual void SupplyOutputs() = 0;

  // For a device's kernel that checks its data: adds an input that holds a Verdict, and returns its
  // index. The run throws after its last step, so the kernel must make bad data harmless.
  virtual int AddCheck(CheckError error) = 0;

  // For a kernel that chooses among algorithms: adds its choice to the step's label in profiles.
  virtual void NameMethod(std::string_view method) = 0;
};

// Prepares the kernels of plans, for the nodes whose shapes are known before they run.
class Device {
 public:
  virtual ~Device() = default;

  // Whether there is a kernel, worth using, for these types and shapes.
  virtual bool Takes(const Call& call) const = 0;

  // Rewrites a specialised graph into nodes that suit this device. The CPU runs any that it
  // declines.
  virtual void Optimize(Graph& graph, const Registry& registry) const = 0;

  virtual Kernel Prepare(KernelContext& context) const = 0;
  virtual Kernel PrepareCopy(const Layout& from, const Layout& to, int threads) const = 0;
  virtual Allocator& allocator() const = 0;

  // The order of axes that a node's kernel will require of an input, if that is known beforehand.
  virtual Dims OrderOfInput(const Graph&, const Node&, int /*input*/) const { return {}; }
  // Whether a kernel reads an input from the host's memory, although it runs on the device.
  virtual bool ReadsFromHost(const Call&, int /*input*/) const { return false; }

  // Kernels that do not depend on each other may cost less if they are launched together.
  virtual bool CanJoin(const Kernel&) const { return false; }
  virtual JointKernel Join(const std::vector<Kernel>&) const { return nullptr; }

  // allocator() as a DeviceMemory, or null if the device works in the host's memory.
  DeviceMemory* memory() const { return dynamic_cast<DeviceMemory*>(&allocator()); }
};

class Provider;

// In order of preference. The last is the CPU's.
using Providers = std::vector<std::shared_ptr<const Provider>>;

// All that is needed to compile a graph, such as the body of a node.
struct Toolchain {
  std::shared_ptr<const Registry> registry;
  Providers providers;
};

class Provider {
 public:
  virtual ~Provider() = default;

  virtual std::string_view name() const = 0;

  // Whether there is a kernel for any form of the operator.
  virtual bool Knows(const std::string& op) const = 0;

  virtual DynamicKernel PrepareDynamic(const Node& node, const Toolchain&) const = 0;

  // Null for a provider that knows only dynamic operators.
  virtual const Device* device() const = 0;
};

// The first provider with a device. It is offered every node that is not dynamic.
inline const Provider& PlanningProvider(const Providers& providers) {
  return **std::ranges::find_if(providers, [](const auto& provider) { return provider->device(); });
}

}  // namespace ortt
