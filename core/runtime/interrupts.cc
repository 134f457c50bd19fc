#include "core/runtime/interrupts.h"

#include <utility>

namespace ortt {
namespace {

// Checks are spaced out, since one may have to wait for a lock such as Python's GIL.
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
