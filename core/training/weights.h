// Tells a model's weights from its other initializers, and chooses the ones to train.
#pragma once

#include <algorithm>
#include <map>
#include <optional>

#include "core/graph/onnx_io.h"

namespace ortt {

using Names = std::vector<std::string>;

inline bool Contains(const Names& names, const std::string& name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

enum class Role {
  kWeight,     // Trained by default.
  kFrozen,     // A weight or a buffer that was exported without a gradient.
  kStatistic,  // A running mean or variance of batch norm.
  kConstant,   // Trained only if it is asked for by its exact name.
};

using Roles = std::map<std::string, Role>;

std::string_view Name(Role role);

// PyTorch's exporter stores equal parameters once, and copies them with Identity nodes. This gives
// each its own initializer again, so that training does not tie them.
void UntieDuplicates(Model& model);

// The role of each float initializer of a graph as it was loaded, judged by how it is used.
Roles FindRoles(const Graph& graph);

// Each entry of the lists is a name, or a shell pattern that is matched against the weights.
// Throws for one that matches nothing.
Names ChooseTrainable(const Roles& roles, const std::optional<Names>& trainable,
                      const Names& frozen);

}  // namespace ortt
