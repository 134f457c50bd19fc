// Puts the layers together: the operators and the providers that programs are built with.
#pragma once

#include <memory>
#include <optional>

#include "core/runtime/provider.h"

namespace ortt {

struct Environment {
  // A copy that prefers the first of these: "cuda", "opencl" or "cpu". Throws if any is absent.
  Environment On(const std::vector<std::string>& names) const;
  Environment With(std::shared_ptr<const Provider> gpu) const;

  // That of the preferred device; null for the CPU.
  DeviceMemory* memory() const { return PlanningProvider(providers).device()->memory(); }

  std::shared_ptr<Registry> registry;
  Providers providers;
  std::shared_ptr<Allocator> allocator;  // The CPU provider's.
  std::optional<int> callers_device;     // The CUDA device that has Python's tensors, if one does.
};

// Every built-in operator, with the host and CPU providers.
Environment MakeEnvironment();

// 0 stands for OpenMP's number. Throws for a negative one.
int ThreadsOrDefault(int threads);

}  // namespace ortt
