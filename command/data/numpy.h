// NumPy's .npy and .npz files, in either axis order and either byte order.
#pragma once

#include "core/io/files.h"
#include "core/tensor/dense.h"

namespace ortt {

Tensor ParseNpy(std::string_view bytes);
NamedTensors ParseNpz(std::string_view bytes);

// Writes the file atomically.
void WriteNpy(const Path& path, const Tensor& tensor);

}  // namespace ortt
