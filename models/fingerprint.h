// Tells whether two files hold the same computation.
#pragma once

#include "core/graph/onnx_io.h"

namespace ortt {

// A checksum of a model's nodes and constants. It leaves out the contents of the initializers that
// `weights` names. Checkpoints store it, so it must not change between releases.
std::string Fingerprint(const Model& model, const NamedTensors& weights);

}  // namespace ortt
