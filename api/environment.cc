#include "api/environment.h"

#include "core/training/training_model.h"
#include "training_ops/cpu/cpu_provider.h"
#include "training_ops/cpu/parallel.h"
#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/optimizers.h"
#include "training_ops/host/host_provider.h"

namespace ortt {

Environment MakeEnvironment() {
  const auto registry = std::make_shared<Registry>();
  DefineOperators(*registry);
  DefineOptimizers(*registry);
  DefineStoredBackward(*registry);
  const std::shared_ptr<Allocator> allocator = MakeCachingAllocator();
  return {registry, {MakeHostProvider(), MakeCpuProvider(allocator)}, allocator};
}

int ThreadsOrDefault(int threads) {
  constexpr int kMostThreads = 4096;
  ORTT_CHECK(threads >= 0 && threads <= kMostThreads, "there cannot be {} threads", threads);
  return threads > 0 ? threads : cpu::DefaultThreads();
}

}  // namespace ortt
