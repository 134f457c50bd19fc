// Lets a caller stop its own thread's runs between two kernels, as on Ctrl-C.
#pragma once

#include <chrono>

namespace ortt {

// While it exists, this thread's runs call `check` periodically, which throws to stop them.
class Interruptible {
 public:
  explicit Interruptible(void (*check)());
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();

  static void Poll();

 private:
  void (*check_)();
  Interruptible* outer_;
  std::chrono::steady_clock::time_point due_;
};

}  // namespace ortt
