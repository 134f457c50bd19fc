// The meaning of ONNX's starts, ends, axes and steps.
#pragma once

#include "core/graph/builder.h"

namespace ortt {

// The slice of `layout` that the call's four inputs from `first` on describe.
View SliceOf(const Layout& layout, const Call& call, size_t first);

}  // namespace ortt
