// Cuts lists of rows into batches that the model takes.
#pragma once

#include "core/base/dims.h"
#include "ortt/session.h"

namespace ortt::command {

class Batching {
 public:
  Batching(int64_t asked, const std::vector<v1::TensorInfo>& inputs);

  int64_t size() const { return size_; }

  // If the model has a fixed batch size, the rows that are left over are dropped. Otherwise a last
  // batch of one row joins the batch before it, since batch norm cannot train on one row.
  std::vector<DimsView> Cut(DimsView rows) const;

  // Repeats rows to fill the last batch, so that Cut drops none.
  Dims Padded(DimsView rows) const;

 private:
  int64_t size_;
  bool is_fixed_ = false;
};

}  // namespace ortt::command
