// Matrix products, as calls of the driver's BLAS.
#include <algorithm>

#include "training_ops/common/layouts.h"
#include "training_ops/common/loops.h"
#include "training_ops/definitions/products.h"
#include "training_ops/gpu/kernels.h"

namespace ortt::gpu {
namespace {

constexpr int64_t kWorkspaceAlignment = 256;

// Describes the last two axes for BLAS. Returns nothing unless either the rows or the columns are
// contiguous and do not overlap.
std::optional<Matrices> AsMatrices(const Layout& layout) {
  const Dims size = SubDims(layout.shape, -2);
  const Dims strides = SubDims(layout.strides, -2);
  if (std::ranges::any_of(layout.strides, [](int64_t stride) { return stride < 0; }))
    return std::nullopt;
  for (const int inner : {1, 0}) {
    const int64_t pitch = size[1 - inner] == 1 ? size[inner] : strides[1 - inner];
    if ((size[inner] == 1 || strides[inner] == 1) && pitch >= size[inner] && pitch <= INT32_MAX) {
      return Matrices{.pitch = pitch, .is_transposed = inner == 0};
    }
  }
  return std::nullopt;
}

// The innermost batch loop becomes one batched BLAS call. The host runs the outer loops.
struct Calls {
  Multiplication sizes;
  Loops outer;
};

std::optional<Calls> Arrange(Layout a, Layout b, Layout c) {
  if (b.count() == Product(SubDims(b.shape, -2))) {  // Fold the batch into the rows.
    const auto as_rows = [](const Layout& x) {
      return x.Reshaped({x.count() / x.shape.back(), x.shape.back()});
    };
    const std::optional<Layout> left = as_rows(a), result = as_rows(c);
    if (left && result)
      std::tie(a, b, c) = std::tuple(*left, b.Reshaped(SubDims(b.shape, -2)).value(), *result);
  }
  const std::optional<Matrices> left = AsMatrices(a), right = AsMatrices(b), result = AsMatrices(c);
  if (!left || !right || !result) return std::nullopt;
  const Dims batch = SubDims(c.shape, 0, -2);
  Calls calls = {
      {a.dtype, 1, c.shape[c.rank() - 2], c.shape.back(), a.shape.back(), *left, *right, *result},
      Loops(batch, Iota(std::ssize(batch)),
            {BatchStrides(a, batch), BatchStrides(b, batch), BatchStrides(c, batch)})};
  if (calls.outer.shape.empty()) return calls;
  const auto take_last = [](Dims& dims) {
    const int64_t last = dims.back();
    dims.pop_back();
    return last;
  };
  calls.sizes.batch = take_last(calls.outer.shape);
  calls.sizes.a.batch_stride = take_last(calls.outer.strides[0]);
  calls.sizes.b.batch_stride = take_last(calls.outer.strides[1]);
  calls.sizes.c.batch_stride = take_last(calls.outer.strides[2]);
  return calls;
}

// The bias's rule makes sure of one matrix on the right, so the product is one call.
Kernel MultiplyWithBias(KernelContext& context, Driver& driver, const Multiplication& sizes) {
  context.RequireRowMajor(2);
  const int64_t workspace = context.Scratch(kBlasWorkspaceBytes + kWorkspaceAlignment);
  return [=, &driver](const KernelArgs& args) {
    std::byte* const start = args.scratch + workspace;
    driver.Multiply(sizes, {args.in(0), args.in(1), args.out(0), args.in(2),
                            start + -reinterpret_cast<uintptr_t>(start) % kWorkspaceAlignment});
  };
}

Kernel MatMul(KernelContext& context, KernelCache& cache) {
  const bool has_bias = !!context.call()[2];
  if (!has_bias) ChooseProductOrder(context);
  const auto arrange = [&] {
    return Arrange(context.input(0), context.input(1), context.output(0));
  };
  std::optional<Calls> calls = arrange();
  for (int input = 0;
       input < 2 && (!calls || !calls->outer.shape.empty() || (has_bias && calls->sizes.batch > 1));
       ++input) {
    context.RequireRowMajor(input);
    calls = arrange();
  }
  auto& [sizes, outer] = calls.value();
  sizes.rounds = IsHalf(context.output(0).dtype);
  if (has_bias) return MultiplyWithBias(context, cache.driver(), sizes);
  std::vector<Kernel> kernels;
  for (int64_t call = 0; call < Product(outer.shape); ++call) {
    Dims at;
    for (const Dims& strides : outer.strides) at.push_back(OffsetOf(call, outer.shape, strides));
    kernels.push_back(Multiply(cache.driver(), sizes, Operand::Input(context, 0).Shifted(at[0]),
                               Operand::Input(context, 1).Shifted(at[1]),
                               Operand::Output(context, 0).Shifted(at[2])));
  }
  return InSequence(std::move(kernels));
}

bool TakesMatMul(const Call& call, const Capabilities&) {
  const auto fits = [](const Dims& shape) {
    return std::max(Product(SubDims(shape, 0, -1)), shape.back()) <= INT32_MAX;
  };
  return IsFloat(call[0].dtype()) && fits(call[0].shape()) && fits(call[1].shape());
}

}  // namespace

Kernel Multiply(Driver& driver, const Multiplication& x, const Operand& a, const Operand& b,
                const Operand& c) {
  if (x.c.is_transposed) {
    return Multiply(driver,
                    {x.dtype, x.batch, x.n, x.m, x.k, x.b.Transposed(), x.a.Transposed(),
                     x.c.Transposed(), x.rounds},
                    b, a, c);
  }
  return [=, &driver](const KernelArgs& args) {
    driver.Multiply(x, {a.In(args), b.In(args), c.In(args)});
  };
}

void AddMatMulKernels(KernelTable& table) {
  table["MatMul"] = table[kFusedMatMul] = {MatMul, TakesMatMul, /*takes_halves=*/true};
}

}  // namespace ortt::gpu
