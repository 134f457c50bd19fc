// The provider that runs graphs on the CPU.
#pragma once

#include "core/runtime/provider.h"

namespace ortt {

std::shared_ptr<const Provider> MakeCpuProvider(std::shared_ptr<Allocator> allocator);

}  // namespace ortt
