// Matrix products: oneDNN for float32, and our own loops for the other types and odd strides.
#include <algorithm>

#include "training_ops/cpu/kernels.h"
#include "training_ops/cpu/onednn.h"
#include "training_ops/cpu/simd/gemm.h"

namespace ortt::cpu {
namespace {

Layout SwapLastAxes(Layout layout) {
  std::swap(layout.shape[layout.rank() - 2], layout.shape.back());
  std::swap(layout.strides[layout.rank() - 2], layout.strides.back());
  return layout;
}

// The same elements, with ordinary strides on the axes of size 1, which oneDNN looks at.
Layout Tidy(const Layout& layout) {
  for (const Layout& form : {layout, SwapLastAxes(layout)}) {
    if (!form.IsRowMajor()) continue;
    const Layout tidy = Layout::RowMajor(form.dtype, form.shape);
    return form == layout ? tidy : SwapLastAxes(tidy);
  }
  return layout;
}

// Whether the rows or the columns are contiguous, and nothing repeats or runs backwards.
bool IsBlasLike(const Layout& layout) {
  const auto is_positive = [](int64_t stride) { return stride > 0; };
  const Dims matrix = SubDims(layout.strides, -2);
  return std::all_of(layout.strides.begin(), layout.strides.end(), is_positive) &&
         ((matrix[1] == 1 && matrix[0] >= layout.shape.back()) ||
          (matrix[0] == 1 && matrix[1] >= layout.shape[layout.rank() - 2]));
}

// Folds the batch into the rows where b has none, and otherwise gives both sides all the axes.
std::optional<ProductLayouts> AsMatrices(const KernelContext& context) {
  const Layout a = context.input(0);
  const Layout b = context.input(1);
  const Layout c = context.output(0);
  const Dims b_matrix = SubDims(b.shape, -2);
  const auto padded = [&](const Layout& x) { return Join(Dims(c.rank() - x.rank(), 1), x.shape); };
  const auto rows = [](const Layout& x) {
    return Dims{x.count() / x.shape.back(), x.shape.back()};
  };
  const bool folds = b.count() == Product(b_matrix);
  const std::optional<Layout> left = a.Reshaped(folds ? rows(a) : padded(a));
  const std::optional<Layout> result = c.Reshaped(folds ? rows(c) : c.shape);
  if (!left || !result) return std::nullopt;
  const ProductLayouts layouts = {Tidy(*left),
                                  Tidy(b.Reshaped(folds ? b_matrix : padded(b)).value()),
                                  Tidy(*result), context.call().inputs.size() > 2};
  if (!IsBlasLike(layouts.a) || !IsBlasLike(layouts.b)) return std::nullopt;
  return layouts;
}

std::optional<Kernel> TryOneDnn(KernelContext& context) {
  std::optional<ProductLayouts> layouts = AsMatrices(context);
  if (!layouts) return std::nullopt;
  if (layouts->c.strides.back() != 1) {  // The transposed result is the product b^T * a^T.
    layouts = {SwapLastAxes(layouts->b), SwapLastAxes(layouts->a), SwapLastAxes(layouts->c),
               /*has_bias=*/false, /*is_swapped=*/true};
  }
  return PrepareOneDnnMatMul(context, *layouts);
}

template <typename T>
void MultiplyIntegers(ProductSize size, Strided<const T> a, Strided<const T> b, Strided<T> c,
                      bool) {
  for (int64_t row = 0; row < size.m; ++row) {
    for (int64_t column = 0; column < size.n; ++column) {
      uint64_t sum = 0;
      for (int64_t k = 0; k < size.k; ++k) {
        sum += static_cast<uint64_t>(+a.Row(row)[k * a.column_stride]) *
               static_cast<uint64_t>(+b.Row(k)[column]);
      }
      c.Row(row)[column] = static_cast<T>(sum);
    }
  }
}

template <typename T>
auto FindMultiply() {
  if constexpr (std::is_floating_point_v<T>) {
    return GemmLoops<T>::Find().multiply;
  } else {
    return MultiplyIntegers<T>;
  }
}

template <typename T>
Kernel OwnMatMul(KernelContext& context) {
  constexpr int64_t kRows = 96;
  constexpr int64_t kDepth = 256;
  const Layout a = context.input(0);
  const Layout b = context.RequireRowMajor(1);
  const Dims shape = context.ChooseOrder(0, Iota(context.output(0).rank())).shape;
  const Dims batch = SubDims(shape, 0, -2);
  const auto batch_strides = [&](const Layout& x) {
    return Layout{x.dtype, SubDims(x.shape, 0, -2), SubDims(x.strides, 0, -2)}.BroadcastStrides(
        batch);
  };
  const ProductSize size = {shape[shape.size() - 2], shape.back(), a.shape.back()};
  const int64_t depth = std::is_floating_point_v<T> ? kDepth : size.k;
  const int64_t blocks = CeilDiv(size.m, kRows);
  const bool has_bias = context.call().inputs.size() > 2;
  const Workers workers(context.threads(), Product(batch) * blocks, size.n * size.k);
  return [=, a_batch = batch_strides(a), b_batch = batch_strides(b),
          a_matrix = SubDims(a.strides, -2), multiply = FindMultiply<T>()](const KernelArgs& args) {
    workers.Each([&](int64_t item) {
      const int64_t matrix = item / blocks;
      const int64_t row = item % blocks * kRows;
      const int64_t rows = std::min(kRows, size.m - row);
      const T* left = args.in<T>(0) + OffsetOf(matrix, batch, a_batch) + row * a_matrix[0];
      const Strided<const T> right = {args.in<T>(1) + OffsetOf(matrix, batch, b_batch), size.n};
      const Strided<T> c = {args.out<T>(0) + (matrix * size.m + row) * size.n, size.n};
      for (int64_t i = 0; has_bias && i < rows; ++i) std::copy_n(args.in<T>(2), size.n, c.Row(i));
      for (int64_t k = 0; k < size.k; k += depth) {
        multiply({rows, size.n, std::min(depth, size.k - k)},
                 {left + k * a_matrix[1], a_matrix[0], a_matrix[1]}, right.From(k), c,
                 has_bias || k > 0);
      }
    });
  };
}

// Writes the result transposed if its readers would otherwise copy it, as a weight's gradient.
void ChooseOutputOrder(KernelContext& context) {
  const Layout output = context.output(0);
  Dims transposed = Iota(output.rank());
  std::swap(transposed[output.rank() - 2], transposed.back());
  const bool folds_batch = output.rank() > 2 && context.input(1).rank() < output.rank();
  if (context.call().inputs.size() == 2 && !folds_batch &&
      context.PreferredOrder(0) == transposed) {
    context.ChooseOrder(0, transposed);
  }
}

Kernel MatMul(KernelContext& context) {
  if (context.call().inputs.size() > 2) context.RequireRowMajor(2);
  if (context.input(0).dtype == DType::kFloat32) {
    ChooseOutputOrder(context);
    if (auto kernel = TryOneDnn(context)) return *kernel;
    for (const int side : {0, 1}) {
      const bool copy_helps = side == 0 || !IsBlasLike(Tidy(context.input(1)));
      if (copy_helps) context.RequireRowMajor(side);
    }
    if (auto kernel = TryOneDnn(context)) return *kernel;
  }
  return Visit(context.input(0).dtype, [&]<typename T>(T) { return OwnMatMul<T>(context); });
}

}  // namespace

void AddMatMulKernels(KernelTable& table) { table["MatMul"] = {MatMul}; }

}  // namespace ortt::cpu
