// Large float32 products in our own loops: operands are copied, block by block, into the order in
// which the registers want them.
#pragma once

#include <span>

#include "training_ops/cpu/kernels.h"
#include "training_ops/cpu/onednn.h"
#include "training_ops/simd/gemm.h"

namespace ortt::cpu {

// Whether these loops are faster than oneDNN's on this processor, even with nothing to skip.
bool PrefersPackedProducts();

class PackedProduct {
 public:
  // Which operand is a gradient. Its rows are often all zeros, for padding or ignored labels.
  enum class Gradient { kNeither, kLeft, kRight };

  // All three layouts have one rank. Either axis of `a` and `b` is contiguous, and so are the
  // matrices of `c`.
  PackedProduct(KernelContext& context, const ProductLayouts& layouts,
                Gradient gradient = Gradient::kNeither);

  // `bias`, which may be null, is added to each row.
  void operator()(const KernelArgs& args, const float* a, const float* b, const float* bias,
                  float* c) const;

  // The share of the work that zeros would spare.
  double SkippedShare(const KernelArgs& args, const float* a, const float* b) const;

 private:
  friend class SerialProduct;

  // Consecutive rows or depths that are not zero. `before` counts those of the earlier runs.
  struct Run {
    int64_t start, count, before;
  };
  struct Range {
    int64_t begin, end;
  };
  // One worker's share of one matrix. Rows and depths are counted along the runs.
  struct Task {
    Strided<const float> a, b;
    const float* bias;
    Strided<float> c;
    std::span<const Run> row_runs, depth_runs;
    Range rows, columns, depths;
  };
  enum class Skips { kNothing, kRows, kDepthsOfLeft, kDepthsOfRight };

  static ProductSize ChooseGrid(ProductSize size, int64_t matrices, int threads);
  std::span<const Run> FindRuns(const KernelArgs& args, const float* a, const float* b) const;
  static void Multiply(const GemmLoops<float>& loops, const Task& task, float* left, float* right);

  GemmLoops<float> loops_ = GemmLoops<float>::Find();
  ProductSize size_;
  Dims batch_, a_batch_, b_batch_, c_batch_, a_matrix_, b_matrix_;
  Skips skips_ = Skips::kNothing;
  ProductSize grid_;  // Into how many parts each axis is divided among the workers.
  Workers workers_;
  ScratchArray<float> left_, right_, partial_sums_;
  ScratchArray<Run> runs_;
};

// The same loops on the calling worker alone, for sizes that only a run can tell.
class SerialProduct {
 public:
  SerialProduct(KernelContext& context, int64_t most_columns, int workers);

  // Either axis of `a` and `b` is contiguous, and so are the rows of `c`.
  void operator()(const KernelArgs& args, int worker, ProductSize size, Strided<const float> a,
                  Strided<const float> b, Strided<float> c) const;

 private:
  GemmLoops<float> loops_ = GemmLoops<float>::Find();
  ScratchArray<float> left_, right_;
};

}  // namespace ortt::cpu
