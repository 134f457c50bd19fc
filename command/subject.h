// The files that a subcommand is given beside its model.
#pragma once

#include "command/commands.h"

namespace ortt::command {

// The subject's options, with its loss loaded.
v1::TrainerOptions OptionsOf(const Subject& subject);

// The weights in the subject's weights file that the model has. Empty if no such file was given.
NamedTensors LoadWeights(const Subject& subject, const NamedTensors& present);

}  // namespace ortt::command
