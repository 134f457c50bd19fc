// Whole-tensor copies and conversions on the host, for data that enters or leaves the runtime.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "core/tensor/tensor.h"

namespace ortt {

using NamedTensors = std::map<std::string, Tensor>;

// A row-major copy on the heap.
Tensor CopyOf(const Tensor& tensor);

// The tensor itself if it is row-major, and otherwise a copy that is.
Tensor RowMajor(const Tensor& tensor);

Tensor ZerosOf(DType dtype, const Dims& shape);

// Copies row-major elements. Any byte but 0 becomes true in a tensor of bools.
Tensor TensorOfBytes(DType dtype, const Dims& shape, std::string_view bytes);

// The memory of a row-major tensor.
std::string_view BytesOf(const Tensor& tensor);

// Rounds to a float type. Throws for an element that `dtype` cannot hold otherwise.
Tensor Converted(const Tensor& tensor, DType dtype);

}  // namespace ortt
