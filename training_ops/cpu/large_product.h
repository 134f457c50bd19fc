// Large matrix products: chooses between the packed loops and oneDNN, and what to skip.
#pragma once

#include "training_ops/cpu/onednn.h"

namespace ortt::cpu {

// The operands are float32 or of half types, and their rows or columns are contiguous. Each matrix
// of the result is row-major.
Kernel PrepareLargeProduct(KernelContext& context, const ProductLayouts& layouts);

// Whether the packed loops run even where there is nothing to skip.
bool PrefersPackedProducts();

}  // namespace ortt::cpu
