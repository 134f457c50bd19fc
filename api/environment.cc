#include "api/environment.h"

#include "core/base/sanitizer.h"
#include "models/training_model.h"
#include "training_ops/cpu/cpu_provider.h"
#include "training_ops/cpu/parallel.h"
#include "training_ops/definitions/definitions.h"
#include "training_ops/gpu/gpu_provider.h"
#include "training_ops/host/host_provider.h"

namespace ortt {

Environment Environment::On(const std::vector<std::string>& names) const {
  Providers gpus;
  for (const std::string& name : names) {
    ORTT_CHECK(name == "cuda" || name == "opencl" || name == "cpu",
               "there is no provider named '{}': there are cuda, opencl and cpu", name);
    gpus.push_back(name == "cpu" ? nullptr : SharedGpuProvider(name, allows_tf32));
  }
  return gpus.empty() || !gpus.front() ? *this : With(gpus.front());
}

Environment Environment::With(std::shared_ptr<const Provider> gpu) const {
  Environment copy = *this;
  copy.providers.insert(copy.providers.end() - 1, std::move(gpu));
  return copy;
}

Environment MakeEnvironment() {
  const auto registry = std::make_shared<Registry>(MakeRegistry());
  DefineStoredBackward(*registry);
  // AddressSanitizer can check only blocks that come straight from the heap.
  const std::shared_ptr<Allocator> allocator =
      kIsSanitized ? std::shared_ptr<Allocator>(&HeapAllocator(), [](void*) {})
                   : MakeCachingAllocator();
  return {registry, {MakeHostProvider(), MakeCpuProvider(allocator)}, allocator};
}

int ThreadsOrDefault(int threads) {
  constexpr int kMostThreads = 4096;
  ORTT_CHECK(threads >= 0 && threads <= kMostThreads, "there cannot be {} threads", threads);
  return threads > 0 ? threads : cpu::DefaultThreads();
}

}  // namespace ortt
