#include "core/runtime/interrupts.h"

#include <utility>

namespace ortt {
namespace {

// A check may have to wait for a lock, such as Python's.
constexpr std::chrono::milliseconds kInterval{100};

thread_local Interruptible* innermost = nullptr;

}  // namespace

Interruptible::Interruptible(void (*check)())
    : check_(check),
      outer_(std::exchange(innermost, this)),
      due_(std::chrono::steady_clock::now() + kInterval) {}

Interruptible::~Interruptible() { innermost = outer_; }

void Interruptible::Poll() {
  Interruptible* const self = innermost;
  if (!self || std::chrono::steady_clock::now() < self->due_) return;
  self->check_();
  self->due_ = std::chrono::steady_clock::now() + kInterval;
}

}  // namespace ortt
