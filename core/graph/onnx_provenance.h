// What PyTorch's present exporter notes about the module behind a graph.
#pragma once

#include "core/graph/onnx_tensors.h"

namespace ortt {

// Nothing for a graph from elsewhere. Where the exporter has merged equal parameters, this names
// each again with an Identity node, as the TorchScript exporter does.
std::optional<Provenance> RestoreProvenance(onnx::GraphProto& graph);

}  // namespace ortt
