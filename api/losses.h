// Appends a loss to a network.
#pragma once

#include "api/loaded_model.h"
#include "ortt/trainer.h"

namespace ortt {

// The name of the loss among a network's outputs. No value of a model has it.
inline constexpr const char* kLoss = "";

// The loss's own inputs follow the network's data, and its value becomes the first output. With
// `keep_outputs` the model's outputs follow that.
Network WithLoss(Network network, const v1::TrainerOptions& options, bool keep_outputs,
                 const Registry& registry);

// "cross-entropy" and the like. Throws for a name that is not one.
v1::Loss LossNamed(const std::string& name);

// Such a name, or "graph".
std::string_view LossName(const v1::TrainerOptions& options);

}  // namespace ortt
