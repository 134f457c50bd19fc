// Divides backward into stages, so that each output's gradient can be given and seen separately.
#pragma once

#include <vector>

#include "core/autodiff/activity.h"

namespace ortt {

// Groups the nodes that gradients pass through by the set of outputs that they reach without
// crossing another output. So independent outputs share no stage, and an output that feeds another
// ends a stage. Returns node indices; each stage reads only from the stages before it.
std::vector<Dims> FindStages(const Graph& graph, const Activity& activity);

}  // namespace ortt
