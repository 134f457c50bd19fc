// Finds a graph's values by name, and writes lists of names for messages.
#pragma once

#include <algorithm>

#include "core/graph/graph.h"
#include "core/tensor/dense.h"

namespace ortt {

using Names = std::vector<std::string>;

inline bool Contains(const Names& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

Names KeysOf(const NamedTensors& tensors);

// Pairs each name with the tensor at its position, and leaves out the absent tensors.
NamedTensors ByName(const Names& names, std::span<const Tensor> tensors);

Names NamesOf(const Graph& graph, std::span<const ValueId> values);

// The position in `among` of the value that has this name. If there is none, the error uses `kind`
// to say what was looked for, such as "output".
int FindPosition(const Graph& graph, std::span<const ValueId> among, const std::string& name,
                 std::string_view kind);
std::vector<int> FindPositions(const Graph& graph, std::span<const ValueId> among,
                               const Names& names, std::string_view kind);

// The same searches, returning the values instead of their positions.
ValueId FindValue(const Graph& graph, std::span<const ValueId> among, const std::string& name,
                  std::string_view kind);
ValueIds FindValues(const Graph& graph, std::span<const ValueId> among, const Names& names,
                    std::string_view kind);

// "[batch, 3, ?]"
std::string ToString(const std::vector<DeclaredSize>& shape);

// "'a', 'b', 'c'", cut short after `most` names.
std::string Listed(const Names& names, size_t most = 8);

}  // namespace ortt
