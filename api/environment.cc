#include "api/environment.h"

#include "training_ops/cpu/cpu_provider.h"
#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/optimizers.h"
#include "training_ops/host/host_provider.h"

namespace ortt {

Environment MakeEnvironment() {
  const auto registry = std::make_shared<Registry>();
  DefineOperators(*registry);
  DefineOptimizers(*registry);
  const std::shared_ptr<Allocator> allocator = MakeCachingAllocator();
  return {registry, {MakeHostProvider(), MakeCpuProvider(allocator)}, allocator};
}

}  // namespace ortt
