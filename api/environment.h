// Puts the layers together: the operators and the providers that programs are built with.
#pragma once

#include <memory>

#include "core/runtime/provider.h"

namespace ortt {

struct Environment {
  std::shared_ptr<Registry> registry;
  Providers providers;
  std::shared_ptr<Allocator> allocator;  // The CPU provider's.
};

// Every built-in operator, with the host and CPU providers.
Environment MakeEnvironment();

// 0 stands for OpenMP's number. Throws for a negative one.
int ThreadsOrDefault(int threads);

}  // namespace ortt
