// The files that a subcommand is given beside its model.
#pragma once

#include "tools/command/commands.h"

namespace ortt::command {

// The subject's options, with its loss loaded.
v1::TrainerOptions OptionsOf(const Subject& subject);

// Those of the subject's weights file that the model has. Empty if there is no such file.
NamedTensors LoadWeights(const Subject& subject, const NamedTensors& present);

// Throws unless each of `results` can be written, and is none of the other files. Empty paths are
// left out.
void CheckResults(const std::vector<Path>& results, const Subject& subject,
                  const DataOptions& data = {});

}  // namespace ortt::command
