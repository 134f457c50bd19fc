// The provider that runs PythonOp, ATen and PythonOpGrad through the run's callbacks.
#pragma once

#include "core/runtime/provider.h"

namespace ortt {

std::shared_ptr<const Provider> MakeHostProvider();

}  // namespace ortt
