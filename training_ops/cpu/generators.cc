// Ranges, random numbers, dropout and assertions.
#include <algorithm>
#include <array>
#include <mutex>
#include <random>

#include "training_ops/cpu/kernels.h"
#include "training_ops/simd/random.h"
#include "training_ops/simd/rows.h"

namespace ortt::cpu {
namespace {

template <typename T>
Kernel Range(KernelContext& context) {
  return [count = context.output(0).count()](const KernelArgs& args) {
    using Wide = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;
    const auto start = static_cast<Wide>(+*args.in<T>(0));
    const auto step = static_cast<Wide>(+*args.in<T>(2));
    for (int64_t i = 0; i < count; ++i)
      args.out<T>(0)[i] = static_cast<T>(start + static_cast<Wide>(i) * step);
  };
}

// Draws a random number for each element of the output, a chunk at a time, and calls `use(args,
// first, count, numbers)` on each chunk.
template <typename Use>
Kernel WithUniform(const KernelContext& context, int seed_input, Use use) {
  constexpr int64_t kRun = 1024;
  const int64_t total = context.output(0).count();
  const int64_t stream = context.call().attributes.Int("stream", 0);
  const Workers workers(context.threads(), CeilDiv(total, kRun), 4 * kRun);
  return [=](const KernelArgs& args) {
    workers.Each([&](int64_t run) {
      alignas(kAlignment) std::array<float, kRun + 2 * kRandomBlock>
          buffer;  // NOLINT(*-member-init)
      const int64_t first = run * kRun;
      const int64_t count = std::min(kRun, total - first);
      const RandomStream source = {*args.in<int64_t>(seed_input), stream};
      use(args, first, count, DrawUniform(source, first, count, buffer.data()));
    });
  };
}

Kernel Uniform(KernelContext& context) {
  return WithUniform(
      context, 0, [](const KernelArgs& args, int64_t first, int64_t count, const float* numbers) {
        std::copy_n(numbers, count, args.out<float>(0) + first);
      });
}

template <typename T>
Kernel Dropout(KernelContext& context) {
  ORTT_CHECK(context.call()[1].constant(), "the ratio must be known");
  const double ratio = context.call()[1].constant()->ToScalar();
  context.RequireRowMajor(0);
  context.AllowInPlace(0, 0);
  const auto drop = RowLoops<T>::Find().drop;
  return WithUniform(
      context, 2, [=](const KernelArgs& args, int64_t first, int64_t count, const float* numbers) {
        drop(args.in<T>(0) + first, numbers, count, ratio, args.out<T>(0) + first);
      });
}

DynamicKernel Seed(const Node& node) {
  struct Source {
    std::mutex mutex;
    std::mt19937_64 engine;
  };
  const auto source = std::make_shared<Source>();
  if (node.attributes.Has("start")) {
    source->engine.seed(node.attributes.Get<int64_t>("start"));
  } else {
    std::random_device device;
    source->engine.seed(uint64_t{device()} << 32 | device());
  }
  return [source](std::span<const Tensor>, const RunOptions&) {
    const std::lock_guard lock(source->mutex);
    return Tensors{Tensor::Integer(static_cast<int64_t>(source->engine()))};
  };
}

Kernel Assert(KernelContext& context) {
  const Attributes& attributes = context.call().attributes;
  const ErrorKind kind = attributes.Flag("is_index") ? ErrorKind::kOutOfRange : ErrorKind::kInvalid;
  return [kind, message = attributes.Get<std::string>("message"),
          count = context.RequireRowMajor(0).count()](const KernelArgs& args) {
    const auto* flags = args.in<uint8_t>(0);
    if (std::find(flags, flags + count, 0) != flags + count) throw Error(kind, message);
    *args.out<bool>(0) = true;
  };
}

}  // namespace

void AddGeneratorKernels(KernelTable& table) {
  table["Range"] = ForAllTypes([]<typename T>(T, KernelContext& c) { return Range<T>(c); });
  table["ortt::Seed"].dynamic = Seed;
  table["ortt::Uniform"] = {Uniform};
  table["ortt::Dropout"] = ForFloats([]<typename T>(T, KernelContext& c) { return Dropout<T>(c); });
  table["ortt::Assert"] = {Assert};
}

}  // namespace ortt::cpu
