// Ranges, random numbers, dropout and assertions.
#include <algorithm>
#include <array>
#include <mutex>
#include <random>

#include "training_ops/cpu/items.h"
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

// Draws a random number for elements of the output.
class Draws {
 public:
  Draws(const KernelContext& context, int seed_input)
      : seed_input_(seed_input),
        stream_(context.call().attributes.Int("stream", 0)),
        workers_(context.threads(), CeilDiv(context.output(0).count(), kRun), 4 * kRun) {}

  // Calls `use(first, count, numbers)` on the elements, a chunk at a time.
  template <typename Use>
  void operator()(const KernelArgs& args, const Region& elements, const Use& use) const {
    const RandomStream source = {*args.in<int64_t>(seed_input_), stream_};
    workers_.Over(elements, kRun, [&](int, int64_t first, int64_t end) {
      alignas(kAlignment) std::array<float, kRun + 2 * kRandomBlock>
          buffer;  // NOLINT(*-member-init)
      for (int64_t count = 0; first < end; first += count) {
        count = std::min(kRun - first % kRun, end - first);
        use(first, count, DrawUniform(source, first, count, buffer.data()));
      }
    });
  }

 private:
  static constexpr int64_t kRun = 1024;

  int seed_input_;
  int64_t stream_;
  Workers workers_;
};

Kernel Uniform(KernelContext& context) {
  return [draws = Draws(context, 0),
          all = Region(0, context.output(0).count())](const KernelArgs& args) {
    draws(args, all, [&](int64_t first, int64_t count, const float* numbers) {
      std::copy_n(numbers, count, args.out<float>(0) + first);
    });
  };
}

template <typename T>
Kernel Dropout(KernelContext& context) {
  ORTT_CHECK(context.call()[1].constant(), "the ratio must be known");
  const double ratio = context.call()[1].constant()->ToScalar();
  const Layout x = context.RequireRowMajor(0);
  context.AllowInPlace(0, 0);
  const auto items = Items::Declare(context, x.count(), {x}, {x});
  return [=, draws = Draws(context, 2), drop = RowLoops<T>::Find().drop](const KernelArgs& args) {
    const Region zeros = items->ZeroIn(args, 0);
    draws(args, items->Needed(args) - zeros,
          [&](int64_t first, int64_t count, const float* numbers) {
            drop(args.in<T>(0) + first, numbers, count, ratio, args.out<T>(0) + first);
          });
    items->FillSkipped(args, zeros);
  };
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
