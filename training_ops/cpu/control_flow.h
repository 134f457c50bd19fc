// Runs If, Loop and Scan. The CPU steers them, and their bodies are programs for any device.
#pragma once

#include "core/runtime/provider.h"

namespace ortt::cpu {

DynamicKernel PrepareControlFlow(const Node& node, const Toolchain& toolchain);

}  // namespace ortt::cpu
