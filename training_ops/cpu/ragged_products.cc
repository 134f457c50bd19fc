// Products whose rows are divided among groups by data, as tokens are among experts.
#include <algorithm>

#include "training_ops/common/layouts.h"
#include "training_ops/cpu/kernels.h"
#include "training_ops/cpu/packed_product.h"

namespace ortt::cpu {
namespace {

// The rows of one group.
struct GroupRows {
  int64_t first, count;
};

GroupRows RowsOfGroup(const int64_t* ends, int64_t group) {
  const int64_t first = group == 0 ? 0 : ends[group - 1];
  return {first, ends[group] - first};
}

void CheckEnds(const int64_t* ends, int64_t groups, int64_t rows) {
  ORTT_CHECK(ends[0] >= 0 && std::is_sorted(ends, ends + groups) && ends[groups - 1] <= rows,
             "the groups' ends must rise from 0 to at most the {} rows", rows);
}

// Divides the groups' products among the workers. If there are few groups, each product is cut into
// blocks of columns.
template <typename T>
class GroupProducts {
 public:
  struct Operands {
    ProductSize size;
    Strided<const T> a, b;
    Strided<T> c;
  };

  GroupProducts(KernelContext& context, int64_t groups, int64_t columns)
      : width_(RoundUp(CeilDiv(columns, CeilDiv(kItemsPerThread * context.threads(), groups)),
                       kLeastWidth)),
        blocks_(CeilDiv(columns, width_)),
        workers_(context.threads(), groups * blocks_, width_, context.input(0).count() / groups),
        packed_(context, {INT32_MAX, width_, INT32_MAX}, workers_.size()) {}

  // `operands(group)` describes that group's product.
  template <typename Describe>
  void operator()(const KernelArgs& args, const Describe& operands) const {
    workers_.Share([&](int worker, int64_t item) {
      auto [size, a, b, c] = operands(item / blocks_);
      const int64_t column = item % blocks_ * width_;
      size.n = std::min(width_, size.n - column);
      if (size.m == 0) return;
      if constexpr (std::is_same_v<T, float>) {
        const auto matrix = [](Strided<const T> x) {
          return Matrix(x.data, DType::kFloat32, x.row_stride, x.column_stride);
        };
        packed_(args, worker, {size, matrix(a), matrix(b.At(0, column)), c.At(0, column)});
      } else {
        for (int64_t row = 0; row < size.m; ++row) std::fill_n(c.Row(row) + column, size.n, 0);
        if (size.k > 0) loops_.multiply(size, a, b.At(0, column), c.At(0, column), true);
      }
    });
  }

 private:
  static constexpr int64_t kItemsPerThread = 4;
  static constexpr int64_t kLeastWidth = 64;

  GemmLoops<T> loops_ = GemmLoops<T>::Find();
  int64_t width_, blocks_;
  Workers workers_;
  SerialProduct packed_;
};

template <typename T>
Kernel RaggedMatMul(KernelContext& context) {
  const Dims x = context.RequireRowMajor(0).shape;
  // Only the packed loops read weights that are stored transposed, as a Linear's are.
  const bool is_transposed =
      std::is_same_v<T, float> && context.input(1).IsDense(TransposedOrder(3));
  const Layout w = context.RequireOrder(1, is_transposed ? TransposedOrder(3) : Iota(3));
  context.RequireRowMajor(2);
  const int64_t groups = w.shape[0], rows = x[0], k = x[1], n = w.shape[2];
  return [=, products = GroupProducts<T>(context, groups, n)](const KernelArgs& args) {
    const auto* ends = args.in<int64_t>(2);
    CheckEnds(ends, groups, rows);
    products(args, [&](int64_t group) -> typename GroupProducts<T>::Operands {
      const auto [first, count] = RowsOfGroup(ends, group);
      return {{count, n, k},
              {args.in<T>(0) + first * k, k},
              {args.in<T>(1) + group * k * n, is_transposed ? 1 : n, is_transposed ? k : 1},
              {args.out<T>(0) + first * n, n}};
    });
    std::fill(args.out<T>(0) + ends[groups - 1] * n, args.out<T>(0) + rows * n, 0);
  };
}

template <typename T>
Kernel RaggedMatMulGrad(KernelContext& context) {
  for (int index = 0; index < 3; ++index) context.RequireRowMajor(index);
  const bool is_transposed = context.PreferredOrder(0) == TransposedOrder(3);
  if (is_transposed) context.ChooseOrder(0, TransposedOrder(3));
  const int left = is_transposed ? 1 : 0;
  const int64_t groups = context.output(0).shape[0], rows = context.input(0).shape[0];
  const int64_t m = context.input(left).shape[1], n = context.input(1 - left).shape[1];
  return [=, products = GroupProducts<T>(context, groups, n)](const KernelArgs& args) {
    const auto* ends = args.in<int64_t>(2);
    CheckEnds(ends, groups, rows);
    products(args, [&](int64_t group) -> typename GroupProducts<T>::Operands {
      const auto [first, count] = RowsOfGroup(ends, group);
      return {{m, n, count},
              {args.in<T>(left) + first * m, 1, m},
              {args.in<T>(1 - left) + first * n, n},
              {args.out<T>(0) + group * m * n, n}};
    });
  };
}

}  // namespace

void AddRaggedProductKernels(KernelTable& table) {
  table["ortt::RaggedMatMul"] =
      ForFloats([]<typename T>(T, KernelContext& c) { return RaggedMatMul<T>(c); });
  table["ortt::RaggedMatMulGrad"] =
      ForFloats([]<typename T>(T, KernelContext& c) { return RaggedMatMulGrad<T>(c); });
}

}  // namespace ortt::cpu
