// Tells a model's weights from its other initializers, and chooses the ones to train.
#pragma once

#include <algorithm>
#include <map>
#include <optional>

#include "core/training/torch_exports.h"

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

// The role of each float initializer of a model as it was loaded: what its exporter has noted, or
// else what its uses suggest.
Roles FindRoles(const Model& model);

// Each entry of the lists is a name, or a shell pattern that is matched against the weights.
// Throws for one that matches nothing. The result is sorted.
Names ChooseTrainable(const Roles& roles, const TorchNames& aliases,
                      const std::optional<Names>& trainable, const Names& frozen);

}  // namespace ortt
