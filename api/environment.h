// Puts the layers together: the operators and the providers that programs are built with.
#pragma once

#include <memory>
#include <optional>

#include "core/runtime/provider.h"

namespace ortt {

struct Environment {
  // A copy that prefers the first of the providers named, each of which is "cuda", "opencl" or
  // "cpu". Throws if any of them is not available.
  Environment On(const std::vector<std::string>& names) const;
  Environment With(std::shared_ptr<const Provider> gpu) const;

  Toolchain toolchain() const { return {registry, providers}; }

  // The memory of the preferred device, or null for the CPU.
  DeviceMemory* memory() const { return PlanningProvider(providers).device()->memory(); }

  std::shared_ptr<Registry> registry;
  Providers providers;
  std::shared_ptr<Allocator> allocator;  // The CPU provider's.
  std::optional<int> callers_device;     // The CUDA device that has Python's tensors, if one does.
  bool allows_tf32 = false;              // For the provider that On chooses.
  bool autocasts = false;                // Training steps multiply in bfloat16.
};

// Every built-in operator, with the host and CPU providers.
Environment MakeEnvironment();

// Replaces 0 by OpenMP's number of threads. Throws for a negative or absurdly large number.
int ThreadsOrDefault(int threads);

}  // namespace ortt
