// Cuts lists of rows into batches that the model takes.
#pragma once

#include "core/base/dims.h"
#include "ortt/session.h"

namespace ortt::command {

class Batching {
 public:
  Batching(int64_t asked, const std::vector<v1::TensorInfo>& inputs);

  int64_t size() const { return size_; }

  // A model with a fixed batch size loses the rows that are left over. For any other, a last batch
  // of one row joins the one before it, since batch norm cannot train on it.
  std::vector<DimsView> Cut(DimsView rows) const;

  // Rows that Cut would lose are filled up with repeats instead.
  Dims Padded(DimsView rows) const;

 private:
  int64_t size_;
  bool is_fixed_ = false;
};

}  // namespace ortt::command
