// The safetensors format: a JSON header, and then the tensors' little-endian elements.
#pragma once

#include "core/io/files.h"
#include "core/tensor/dense.h"

namespace ortt {

struct Safetensors {
  NamedTensors tensors;
  std::map<std::string, std::string> metadata;
};

Safetensors ReadSafetensors(const Path& path);

// Replaces the file atomically.
void WriteSafetensors(const Path& path, const Safetensors& contents);

}  // namespace ortt
