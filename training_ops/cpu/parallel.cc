#include "training_ops/cpu/parallel.h"

#include <exception>
#include <mutex>

// Declared here because omp.h belongs to the compiler, and other tools cannot always parse it.
extern "C" int omp_get_max_threads();            // NOLINT(readability-identifier-naming)
extern "C" void omp_set_num_threads(int count);  // NOLINT(readability-identifier-naming)

namespace ortt::cpu {

void Workers::RunTeam(const void* task, void (*call)(const void*, int)) const {
  std::mutex mutex;
  std::exception_ptr failure;
  int failed_worker = size_;
#pragma omp parallel for num_threads(size_) schedule(static, 1)
  for (int worker = 0; worker < size_; ++worker) {
    try {
      call(task, worker);
    } catch (...) {
      const std::scoped_lock lock(mutex);
      if (worker < failed_worker) {
        failed_worker = worker;
        failure = std::current_exception();
      }
    }
  }
  if (failure) std::rethrow_exception(failure);
}

int DefaultThreads() { return omp_get_max_threads(); }

ScopedThreads::ScopedThreads(int threads) : previous_(omp_get_max_threads()) {
  omp_set_num_threads(threads);
}

ScopedThreads::~ScopedThreads() { omp_set_num_threads(previous_); }

}  // namespace ortt::cpu
