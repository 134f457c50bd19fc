// Copies a tensor between any two layouts of the same shape.
#pragma once

#include "core/tensor/layout.h"
#include "training_ops/cpu/loop_nest.h"
#include "training_ops/cpu/parallel.h"
#include "training_ops/simd/tiles.h"

namespace ortt::cpu {

class StridedCopy {
 public:
  StridedCopy(const Layout& from, const Layout& to, int threads);

  // Does nothing if `from` and `to` are the same memory, as they are for a kernel run in place.
  void operator()(const void* from, void* to) const;

 private:
  int64_t element_size_;
  LoopNest nest_;
  int64_t tile_columns_;
  int64_t tile_rows_;
  Dims counts_, from_strides_, to_strides_;
  Workers workers_;
  TileCopy copy_;
};

}  // namespace ortt::cpu
