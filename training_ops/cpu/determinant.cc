// Determinants and their gradients, by Gaussian elimination in float64.
#include <algorithm>
#include <cmath>

#include "training_ops/cpu/kernels.h"

namespace ortt::cpu {
namespace {

// Turns the first `size` columns of a row-major matrix into the identity, unless they are singular,
// and returns their determinant.
double Eliminate(double* matrix, int64_t size, int64_t width) {
  double determinant = 1;
  for (int64_t k = 0; k < size; ++k) {
    double* lead = matrix + k * width;
    double* best = lead;
    for (double* row = lead; row < matrix + size * width; row += width) {
      if (std::abs(row[k]) > std::abs(best[k]) || std::isnan(row[k])) best = row;
    }
    if (best != lead) std::swap_ranges(lead, lead + width, best);
    const double pivot = lead[k];
    if (pivot == 0) return 0;
    determinant *= best == lead ? pivot : -pivot;
    for (int64_t j = k; j < width; ++j) lead[j] /= pivot;
    for (double* row = matrix; row < matrix + size * width; row += width) {
      const double factor = row[k];
      for (int64_t j = k; j < width && row != lead; ++j) row[j] -= factor * lead[j];
    }
  }
  return determinant;
}

template <typename T>
void Determinant(const T* x, int64_t size, double* work, T* y) {
  std::copy_n(x, size * size, work);
  *y = static_cast<T>(Eliminate(work, size, size));
}

// The determinant times the transposed inverse. A singular matrix has none, and takes its minors.
template <typename T>
void Cofactors(const T* x, int64_t size, double* work, T* y) {
  for (int64_t i = 0; i < size; ++i) {
    double* identity = std::copy_n(x + i * size, size, work + 2 * i * size);
    for (int64_t j = 0; j < size; ++j) identity[j] = i == j ? 1 : 0;
  }
  const double determinant = Eliminate(work, size, 2 * size);
  for (int64_t at = 0; at < size * size; ++at) {
    const int64_t i = at / size;
    const int64_t j = at % size;
    if (determinant != 0) {
      y[at] = static_cast<T>(determinant * work[(2 * j + 1) * size + i]);
      continue;
    }
    std::copy_n(x, size * size, work);
    for (int64_t k = 0; k < size; ++k) work[i * size + k] = k == j ? 1 : 0;
    y[at] = static_cast<T>(Eliminate(work, size, size));
  }
}

template <typename T>
Kernel ForEachMatrix(KernelContext& context, void (*apply)(const T*, int64_t, double*, T*)) {
  const Dims shape = context.RequireRowMajor(0).shape;
  const int64_t size = shape.back();
  const int64_t count = Product(SubDims(shape, 0, -2));
  const int64_t results = context.output(0).count() / count;
  const Workers workers(context.threads(), count, size * size);
  const ScratchArray<double> work(context, 2 * size * size, workers.size());
  return [=](const KernelArgs& args) {
    workers.Share([&](int worker, int64_t i) {
      apply(args.in<T>(0) + i * size * size, size, work(args, worker),
            args.out<T>(0) + i * results);
    });
  };
}

}  // namespace

void AddDeterminantKernels(KernelTable& table) {
  table["Det"] = ForFloats(
      []<typename T>(T, KernelContext& c) { return ForEachMatrix<T>(c, Determinant<T>); });
  table["ortt::Cofactors"] =
      ForFloats([]<typename T>(T, KernelContext& c) { return ForEachMatrix<T>(c, Cofactors<T>); });
}

}  // namespace ortt::cpu
