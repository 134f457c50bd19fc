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

// The tensor itself if it is row-major and on the host, and otherwise a copy that is.
Tensor RowMajor(const Tensor& tensor);

NamedTensors OnHost(NamedTensors tensors);

Tensor ZerosOf(DType dtype, const Dims& shape);

// Copies row-major elements. Any byte but 0 becomes true in a tensor of bools.
Tensor TensorOfBytes(DType dtype, const Dims& shape, std::string_view bytes);

// The memory of a row-major tensor.
std::string_view BytesOf(const Tensor& tensor);

// Conversion to a float type rounds. Throws on overflow, or on a fraction for an integer type.
Tensor Converted(const Tensor& tensor, DType dtype);

// The position of the first element, in row-major order, for which `test` holds; or -1.
int64_t FindElement(const Tensor& tensor, bool (*test)(double));

bool IsFinite(const Tensor& tensor);

// The inverse of Name(DType). Throws for an unknown name.
DType DTypeNamed(std::string_view name);

}  // namespace ortt
