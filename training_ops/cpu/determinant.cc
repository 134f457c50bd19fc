// Determinants and their gradients, by Eigen's LU decomposition in float64.
#include <Eigen/LU>
#include <algorithm>
#include <cmath>

#include "training_ops/cpu/kernels.h"

namespace ortt::cpu {
namespace {

// A copy of one square matrix in scratch memory, for one call of Determinant or Cofactors. With a
// size that is known at compile time, Eigen unrolls its loops and allocates nothing.
template <int kSize>
class SquareMatrix {
 public:
  // `scratch` has room for two matrices.
  template <typename T>
  SquareMatrix(const T* x, int64_t size, double* scratch)
      : matrix_(scratch, size, size), work_(scratch + size * size, size, size) {
    std::copy_n(x, size * size, scratch);
  }

  double Determinant() {
    work_ = matrix_;
    return DeterminantOf(Lu(work_));
  }

  // The determinant times the transposed inverse.
  template <typename T>
  void Cofactors(T* y) {
    const int64_t size = matrix_.rows();
    work_ = matrix_;
    const Lu lu(work_);
    const double determinant = DeterminantOf(lu);
    if (determinant == 0) return CofactorsOfSingular(y);
    matrix_ = lu.inverse();
    Eigen::Matrix<T, kSize, kSize, Eigen::RowMajor>::Map(y, size, size) =
        (determinant * matrix_.transpose()).template cast<T>();
  }

 private:
  using Matrix = Eigen::Matrix<double, kSize, kSize, Eigen::RowMajor>;
  using Lu = Eigen::PartialPivLU<Eigen::Ref<Matrix>>;  // It overwrites its matrix.

  // A column with no pivot gives exactly 0, even if later columns hold NaNs or infinities. Eigen's
  // search for a pivot can pass over a NaN, so such a column may still contain one.
  static double DeterminantOf(const Lu& lu) {
    for (int64_t k = 0; k < lu.rows(); ++k) {
      if (lu.matrixLU()(k, k) == 0)
        return lu.matrixLU().col(k).tail(lu.rows() - k).hasNaN() ? NAN : 0;
    }
    return lu.determinant();
  }

  // There is no inverse, so each cofactor is a determinant: that of the matrix with row i replaced
  // by the unit vector j.
  template <typename T>
  void CofactorsOfSingular(T* y) {
    const int64_t size = matrix_.rows();
    for (int64_t i = 0; i < size; ++i) {
      for (int64_t j = 0; j < size; ++j) {
        work_ = matrix_;
        work_.row(i) = Eigen::RowVector<double, kSize>::Unit(size, j);
        *y++ = static_cast<T>(DeterminantOf(Lu(work_)));
      }
    }
  }

  Eigen::Map<Matrix> matrix_, work_;
};

// Calls `apply(matrix, result)` for each matrix in the batch.
template <int kSize, typename T, typename Apply>
Kernel ForEachMatrix(KernelContext& context, Apply apply) {
  const Dims shape = context.RequireRowMajor(0).shape;
  const int64_t size = shape.back();
  const int64_t count = Product(SubDims(shape, 0, -2));
  const int64_t results = context.output(0).count() / count;
  const Workers workers(context.threads(), count, size * size);
  const ScratchArray<double> scratch(context, 2 * size * size, workers.size());
  return [=](const KernelArgs& args) {
    workers.Share([&](int worker, int64_t i) {
      SquareMatrix<kSize> matrix(args.in<T>(0) + i * size * size, size, scratch(args, worker));
      apply(matrix, args.out<T>(0) + i * results);
    });
  };
}

// Large batches usually hold small matrices, which therefore get code for their own size.
template <typename Apply>
KernelDef ForSquareMatrices(Apply apply) {
  return ForFloats([apply]<typename T>(T, KernelContext& context) {
    const int64_t size = context.input(0).shape.back();
    if (size == 2) return ForEachMatrix<2, T>(context, apply);
    if (size == 3) return ForEachMatrix<3, T>(context, apply);
    if (size == 4) return ForEachMatrix<4, T>(context, apply);
    return ForEachMatrix<Eigen::Dynamic, T>(context, apply);
  });
}

}  // namespace

void AddDeterminantKernels(KernelTable& table) {
  table["Det"] = ForSquareMatrices(
      []<typename T>(auto& matrix, T* y) { *y = static_cast<T>(matrix.Determinant()); });
  table["ortt::Cofactors"] = ForSquareMatrices([](auto& matrix, auto* y) { matrix.Cofactors(y); });
}

}  // namespace ortt::cpu
