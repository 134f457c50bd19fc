// Reductions, and the kernels that scan or sort along an axis. Floating-point sums are not here,
// because they run inside fused element-wise nodes.
#include <algorithm>
#include <limits>
#include <numeric>

#include "training_ops/cpu/kernels.h"

namespace ortt::cpu {
namespace {

// A NaN beats any number, for the minimum as well as the maximum.
template <typename T>
bool Beats(T a, T b, bool is_max) {
  return (is_max ? a > b : a < b) || (a != a && b == b);  // NOLINT(misc-redundant-expression)
}

// Integers wrap on overflow, and floats accumulate in double.
template <typename T>
using Accumulator = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;

enum class Combine { kSum, kProduct, kMax, kMin };

template <typename T>
T Combined(const T* x, int64_t count, Combine how) {
  if (how == Combine::kSum || how == Combine::kProduct) {
    Accumulator<T> total = how == Combine::kSum ? 0 : 1;
    for (int64_t i = 0; i < count; ++i) {
      const auto term = static_cast<Accumulator<T>>(+x[i]);
      total = how == Combine::kSum ? total + term : total * term;
    }
    return static_cast<T>(total);
  }
  using Limits = std::numeric_limits<T>;
  const bool is_max = how == Combine::kMax;
  T best = is_max ? Limits::lowest() : Limits::max();
  if constexpr (Limits::has_infinity) best = is_max ? -Limits::infinity() : Limits::infinity();
  for (int64_t i = 0; i < count; ++i) best = Beats(x[i], best, is_max) ? x[i] : best;
  return best;
}

// The reduced axes are those along which the output would be broadcast to the input's shape. The
// input is reordered to make them innermost.
KernelDef Reduction(Combine how) {
  return ForAllTypes([how]<typename T>(T, KernelContext& context) {
    const Layout output = context.output(0);
    const Dims strides = output.BroadcastStrides(context.input(0).shape);
    Dims order = Iota(std::ssize(strides));
    std::stable_partition(order.begin(), order.end(),
                          [&](int64_t axis) { return strides[axis] != 0; });
    const int64_t size = context.RequireOrder(0, order).count() / output.count();
    const Workers workers(context.threads(), output.count(), size);
    return [=](const KernelArgs& args) {
      workers.Each(
          [&](int64_t i) { args.out<T>(0)[i] = Combined(args.in<T>(0) + i * size, size, how); });
    };
  });
}

KernelDef ArgExtremum(bool is_max) {
  return ForAllTypes([is_max]<typename T>(T, KernelContext& context) {
    const Attributes& attributes = context.call().attributes;
    const AroundAxis x(context.RequireRowMajor(0).shape, attributes.Int("axis", 0));
    const bool takes_last = attributes.Flag("select_last_index");
    const Workers workers(context.threads(), x.lines(), x.size);
    return [=](const KernelArgs& args) {
      workers.Each([&](int64_t line) {
        const T* values = args.in<T>(0) + x.LineStart(line);
        int64_t best = 0;
        for (int64_t i = 1; i < x.size; ++i) {
          const T value = values[i * x.inner];
          const T leader = values[best * x.inner];
          if (Beats(value, leader, is_max) || (takes_last && value == leader)) best = i;
        }
        args.out<int64_t>(0)[line] = best;
      });
    };
  });
}

template <typename T>
Kernel CumSum(KernelContext& context) {
  const Call& call = context.call();
  const AroundAxis x(context.RequireRowMajor(0).shape, call[1].integers()[0]);
  const bool is_exclusive = call.attributes.Flag("exclusive");
  const bool is_reversed = call.attributes.Flag("reverse");
  const Workers workers(context.threads(), x.lines(), x.size);
  return [=](const KernelArgs& args) {
    workers.Each([&](int64_t line) {
      const int64_t start = x.LineStart(line);
      Accumulator<T> total = 0;
      for (int64_t i = 0; i < x.size; ++i) {
        const int64_t at = start + (is_reversed ? x.size - 1 - i : i) * x.inner;
        const Accumulator<T> next = total + static_cast<Accumulator<T>>(+args.in<T>(0)[at]);
        args.out<T>(0)[at] = static_cast<T>(is_exclusive ? total : next);
        total = next;
      }
    });
  };
}

struct Selection {
  int64_t k;
  bool is_largest, is_sorted, is_stable, is_whole;
};

// Moves the indices of the top k elements to the front. It sees only indices and a comparison, so
// it is compiled once for all element types.
void Select(std::span<int64_t> indices, const Selection& how,
            const std::function<bool(int64_t, int64_t)>& is_larger) {
  const auto precedes = [&](int64_t a, int64_t b) {
    return how.is_largest ? is_larger(a, b) : is_larger(b, a);
  };
  const auto kth = indices.begin() + how.k;
  if (how.is_stable) {
    std::stable_sort(indices.begin(), indices.end(), precedes);
  } else if (how.is_whole) {
    std::sort(indices.begin(), indices.end(), precedes);
  } else if (how.k * 64 <= std::ssize(indices)) {
    std::partial_sort(indices.begin(), kth, indices.end(), precedes);
  } else {
    std::nth_element(indices.begin(), kth - 1, indices.end(), precedes);
    if (how.is_sorted) std::sort(indices.begin(), kth - 1, precedes);
  }
}

template <typename T>
Kernel TopK(KernelContext& context) {
  const Attributes& attributes = context.call().attributes;
  const AroundAxis x(context.RequireRowMajor(0).shape, attributes.Int("axis", -1));
  const AroundAxis y(context.output(0).shape, x.axis);
  const Selection how = {y.size, attributes.Flag("largest", true), attributes.Flag("sorted", true),
                         context.call().op == "TopK", !context.call()[1]};
  const Workers workers(context.threads(), x.lines(), 16 * x.size);
  const ScratchArray<int64_t> scratch(context, x.size, workers.size());
  return [=](const KernelArgs& args) {
    workers.Split([&](int worker, int64_t begin, int64_t end) {
      const std::span indices(scratch(args, worker), x.size);
      for (int64_t line = begin; line < end; ++line) {
        const T* values = args.in<T>(0) + x.LineStart(line);
        std::iota(indices.begin(), indices.end(), 0);
        Select(indices, how, [values, step = x.inner](int64_t a, int64_t b) {
          return Beats(values[a * step], values[b * step], /*is_max=*/true);
        });
        for (int64_t i = 0, at = y.LineStart(line); i < y.size; ++i, at += y.inner) {
          args.out<T>(0)[at] = values[indices[i] * x.inner];
          args.out<int64_t>(1)[at] = indices[i];
        }
      }
    });
  };
}

}  // namespace

void AddReductionKernels(KernelTable& table) {
  table["ortt::SumToShape"] = Reduction(Combine::kSum);
  table["ReduceProd"] = Reduction(Combine::kProduct);
  table["ReduceMax"] = Reduction(Combine::kMax);
  table["ReduceMin"] = Reduction(Combine::kMin);
  table["ArgMax"] = ArgExtremum(/*is_max=*/true);
  table["ArgMin"] = ArgExtremum(/*is_max=*/false);
  table["CumSum"] = ForAllTypes([]<typename T>(T, KernelContext& c) { return CumSum<T>(c); });
  table["TopK"] = table["ortt::UnstableTopK"] =
      ForAllTypes([]<typename T>(T, KernelContext& c) { return TopK<T>(c); });
}

}  // namespace ortt::cpu
