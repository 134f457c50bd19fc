// A language model's output layer and its loss, as one kernel that never holds all the logits.
#pragma once

namespace ortt {

// The inputs are features of [rows, width], weights of [width, classes], a bias or none, and
// labels. The outputs are the sum of the rows' cross-entropies, and its gradient for each of the
// first three inputs. A gradient is a scalar 0 unless the attribute "trained" lists that input.
inline constexpr const char* kProjectedLoss = "internal::ProjectedLoss";

}  // namespace ortt
