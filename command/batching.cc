#include "command/batching.h"

#include "core/base/error.h"

namespace ortt::command {

Batching::Batching(int64_t asked, const std::vector<v1::TensorInfo>& inputs)
    : size_(asked > 0 ? asked : 32) {
  for (const v1::TensorInfo& input : inputs) {
    if (input.shape.empty() || input.shape[0] <= 0) continue;
    size_ = input.shape[0];
    is_fixed_ = true;
    ORTT_CHECK(asked == 0 || asked == size_,
               "the model's input '{}' has a fixed batch size of {}. Export it with a dynamic one, "
               "or train with --accumulate",
               input.name, size_);
  }
}

std::vector<DimsView> Batching::Cut(DimsView rows) const {
  std::vector<DimsView> batches;
  while (std::ssize(rows) >= (is_fixed_ ? size_ : 1)) {
    const bool takes_rest = !is_fixed_ && std::ssize(rows) - 1 <= size_ && size_ > 1;
    batches.push_back(rows.first(takes_rest ? rows.size() : size_));
    rows = rows.subspan(batches.back().size());
  }
  return batches;
}

Dims Batching::Padded(DimsView rows) const {
  Dims padded(rows.begin(), rows.end());
  if (is_fixed_ && !rows.empty()) padded.resize(RoundUp(std::ssize(rows), size_), rows.back());
  return padded;
}

}  // namespace ortt::command
