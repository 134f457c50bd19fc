#include "core/base/threads.h"

#include <pthread.h>

#include <atomic>

namespace ortt {

int UsableThreads(int wanted) {
  static std::atomic<bool> has_lost_pool = false;
  if (wanted == 1) return 1;
  [[maybe_unused]] static const int registration =
      pthread_atfork(nullptr, nullptr, [] { has_lost_pool = true; });
  return has_lost_pool ? 1 : wanted;
}

}  // namespace ortt
