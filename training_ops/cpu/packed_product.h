// Large float32 products in our own loops. The operands are packed block by block into the order in
// which the inner loop reads them. "Depth" is the axis k that is summed over.
#pragma once

#include <span>

#include "training_ops/cpu/kernels.h"
#include "training_ops/cpu/onednn.h"
#include "training_ops/simd/gemm.h"

namespace ortt::cpu {

class PackedProduct {
 public:
  // Which operand is a gradient. Its rows are often all zeros, for padding or ignored labels.
  enum class Gradient { kNeither, kLeft, kRight };

  // All three layouts have the same rank. In `a` and in `b`, either the rows or the columns are
  // contiguous. Each matrix of `c` is row-major.
  PackedProduct(KernelContext& context, const ProductLayouts& layouts,
                Gradient gradient = Gradient::kNeither);

  // `bias`, which may be null, is added to each row.
  void operator()(const KernelArgs& args, const float* a, const float* b, const float* bias,
                  float* c) const;

  // The fraction of the work that skipping the gradient's zero lines would save.
  double SkippedShare(const KernelArgs& args, const float* a, const float* b) const;

 private:
  friend class SerialProduct;

  // Consecutive lines (rows or depths) that are not all zeros. `before` is the number of lines in
  // the earlier runs.
  struct Run {
    int64_t start, count, before;
  };
  struct Range {
    int64_t begin, end;
  };
  // One worker's share of one matrix. `rows` and `depths` number only the lines in the runs.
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
  ProductSize grid_;  // The number of parts that each axis is cut into for the workers.
  Workers workers_;
  ScratchArray<float> left_, right_, partial_sums_;
  ScratchArray<Run> runs_;
};

// The same loops on the calling worker alone, for sizes that are known only at run time.
class SerialProduct {
 public:
  SerialProduct(KernelContext& context, int64_t most_columns, int workers);

  // In `a` and in `b`, either the rows or the columns are contiguous. So are the rows of `c`.
  void operator()(const KernelArgs& args, int worker, ProductSize size, Strided<const float> a,
                  Strided<const float> b, Strided<float> c) const;

 private:
  GemmLoops<float> loops_ = GemmLoops<float>::Find();
  ScratchArray<float> left_, right_;
};

}  // namespace ortt::cpu
