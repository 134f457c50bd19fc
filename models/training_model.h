// Exported training models: one graph for both directions, and a manifest in its metadata.
#pragma once

#include "models/network.h"

namespace ortt {

// The name of the function that holds a training model's forward pass in evaluation mode.
inline constexpr const char* kEvaluationFunction = "Evaluate";

// The graph's inputs are the data, then a gradient for each of `seeded`. Its outputs are the
// model's, then the new contents of `updates`, then the gradient of each of `differentiated`.
struct Manifest {
  Names seeded;          // Outputs.
  Names differentiated;  // Initializers and inputs.
  Names updates;         // Initializers.
  Names state;           // The initializers that are in the module's state_dict.
  std::map<std::string, std::string> aliases;  // Other names for some of `state`.
};

// Nothing for an ordinary model. Throws for a format that is newer than this library.
std::optional<Manifest> ReadManifest(const Model& model);

// The network of a training model's forward pass. Differentiating it reuses the backward nodes in
// the file, so custom gradient rules that were in force at export still apply.
Network MakeStoredNetwork(Model model, const Manifest& manifest, const Registry& registry);

// Registers the operator in which such a network holds its backward nodes.
void DefineStoredBackward(Registry& registry);

}  // namespace ortt
