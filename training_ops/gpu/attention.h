// The two methods of attention, and the code that they share.
#pragma once

#include "training_ops/definitions/attention.h"
#include "training_ops/gpu/kernels.h"

namespace ortt::gpu {

// Both serve ortt::Attention and ortt::AttentionGrad. The second takes no half types.
Kernel AttendInTiles(KernelContext& context, KernelCache& cache);
Kernel AttendByProducts(KernelContext& context, KernelCache& cache);

// Declares the type `T`, the sizes `heads`, `queries` and `keys`, the number `scale`, and
// `KEPT(index)`. It also defines `SCORE(product, b, h, i, j)`: the scaled and masked score of the
// query `i` and the key `j`.
void DefineScores(Launch& launch, const KernelContext& context);

}  // namespace ortt::gpu
