// A job is a kernel's source with its arguments and its grid. Jobs that do not depend on each other
// can share a launch, in which each takes a range of the work-groups.
#pragma once

#include <optional>

#include "training_ops/gpu/kernel_cache.h"
#include "training_ops/gpu/operand.h"

namespace ortt::gpu {

struct Job {
  struct Parameter {
    std::string name;
    std::optional<Operand> operand;  // For an address.
    int64_t alignment = 1;           // The bytes that the body reads there at once.
    DType dtype = DType::kUnknown;   // For a number, as is `bits`.
    uint64_t bits = 0;
  };

  std::string title;  // A word that identifies it in profilers.
  std::vector<Parameter> parameters;
  std::string body;
  Grid grid;
  bool is_copy = false;  // It has nothing to do if its first two addresses are equal.
};

Kernel AsKernel(KernelCache& cache, Job job);

// Whether the kernel came from AsKernel or Together.
bool IsJoinable(const Kernel& kernel);

// Both take joinable kernels that may run at the same time. Those of Together share their
// arguments.
Kernel Together(KernelCache& cache, const std::vector<Kernel>& kernels);
JointKernel JoinJobs(KernelCache& cache, const std::vector<Kernel>& kernels);

// Keeps a kernel that needs many registers, or much local memory, from sharing a launch.
Kernel InOwnLaunch(Kernel kernel);

// Joins kernels into one that runs them in order.
Kernel InSequence(std::vector<Kernel> kernels);

}  // namespace ortt::gpu
