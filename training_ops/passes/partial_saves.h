// Decides which saved tensors forward may leave incomplete.
#pragma once

#include <set>
#include <vector>

#include "core/autodiff/split.h"

namespace ortt {

// Forward skips the rows that the model's outputs do not depend on, and writes ones there. The
// gradient of such a row is zero, so backward is right so long as all that it multiplies that zero
// by is finite. For each output of `graphs.forward`, returns whether that is certain.
std::vector<bool> FindPartialSaves(const TrainingGraphs& graphs, const Registry& registry);

// The outputs of a specialised graph, and what they are views of. A partial output is right only
// where the plan reads it, so no rewrite may let a reader of these values do without them.
std::set<ValueId> FindReturnedValues(const Graph& graph, const Registry& registry);

}  // namespace ortt
