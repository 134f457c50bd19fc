// Reads the metadata that PyTorch's torch.export-based exporter writes about the original module.
#pragma once

#include "models/torch_exports.h"

namespace ortt {

// Nothing for a model without that metadata. Where the exporter has merged equal parameters, this
// gives each its name back with an Identity node, which is what the TorchScript exporter writes.
std::optional<Provenance> ApplyTorchMetadata(Model& model);

}  // namespace ortt
