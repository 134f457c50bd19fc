// Undoes what PyTorch's exporters do to a module's parameters, which does not matter for inference.
#pragma once

#include <map>
#include <optional>

#include "core/graph/onnx_io.h"

namespace ortt {

// By initializer: the parameters behind one that the exporter has transposed or folded.
using TorchNames = std::multimap<std::string, std::string>;

TorchNames FindTorchNames(const Model& model);

// Equal parameters are stored once, and copied by Identity nodes. This gives each its own
// initializer again, so that training does not tie them.
void UntieDuplicates(Model& model);

// Whether an initializer comes from a parameter, where the exporter has noted that.
std::optional<bool> IsParameter(const Model& model, const std::string& name, bool is_matrix);

}  // namespace ortt
