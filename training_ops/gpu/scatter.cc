#include "training_ops/gpu/scatter.h"

namespace ortt::gpu {
namespace {

constexpr int64_t kFirstRun = 256;  // The keys that one work-group sorts.
constexpr int64_t kFanIn = 64;

// A key has an update's target in its high half and its position in the low half. Keys are
// therefore distinct, and the number of smaller keys is a key's position in the sorted run.
Kernel SortInGroups(Launch& launch, const Scatter& x, const Operand& keys) {
  return launch.Pointer("keys", keys)
      .Size("count", x.count)
      .Define("RUN", std::to_string(kFirstRun))
      .ForGroups({CeilDiv(x.count, kFirstRun), kLanes}, Format(R"(
    LOCAL u64 shared[RUN];
    const I run_start = GROUP * RUN, run_size = SMALLER(count - run_start, RUN);
    for (I own = LANE; own < run_size; own += LANES) {{
      const I i = run_start + own;
      {}
      shared[own] = (u64)target << 32 | (u64)i;
    }}
    BARRIER;
    for (I own = LANE; own < run_size; own += LANES) {{
      const u64 key = shared[own];
      I rank = 0;
      for (I other = 0; other < run_size; ++other) rank += shared[other] < key ? 1 : 0;
      keys[run_start + rank] = key;
    }})",
                                                               x.find_target));
}

// Merges sorted runs in pairs. Each key finds its new position by a binary search in the other run.
Kernel MergeRuns(KernelCache& cache, int64_t run, const Operand& from, const Operand& to) {
  return Launch(cache, "Merge")
      .Pointer("from", from)
      .Pointer("to", to)
      .Size("run", run)
      .ForEach(from.layout.count(), R"(
    const u64 key = from[i];
    const I first = SMALLER((i / run ^ 1) * run, count);
    I low = first, high = SMALLER(first + run, count);
    while (low < high) {
      const I middle = low + (high - low) / 2;
      if (from[middle] < key) low = middle + 1; else high = middle;
    }
    to[i / run / 2 * 2 * run + i % run + low - first] = key;)");
}

// One level of the tree that combines the sorted updates. On entry, a position holds a partial
// result if it is the first of its target or a multiple of `span`. On exit the same is true with
// `reach` in place of `span`. Once `reach` covers all updates, the results are written to y.
Kernel Join(KernelCache& cache, const Scatter& x, int64_t span, const Operand& keys,
            const Operand& partial) {
  Launch launch(cache, "Scatter");
  launch.Type("T", x.y.layout.dtype)
      .Define("COMBINE(a, b)", x.combine)
      .Define("TARGET(j)", "(I)(keys[j] >> 32)");
  launch.Define("VALUE(j)",
                "(span == 1 ? updates[(line * size + (I)(u32)keys[j]) * inner + column] : "
                "partial[(line * size + j) * inner + column])");
  launch.Pointer("keys", keys)
      .Pointer("updates", x.updates)
      .Pointer("partial", partial)
      .Pointer("y", x.y);
  launch.Size("size", x.count)
      .Size("inner", x.inner)
      .Size("targets", x.targets)
      .Size("span", span)
      .Size("reach", span * kFanIn);
  return launch.ForEach(x.outer * x.count * x.inner, R"(
    const I column = i % inner, place = i / inner % size, line = i / inner / size;
    const I target = TARGET(place);
    if (place % reach != 0 && TARGET(place - 1) == target) return;
    T total = VALUE(place);
    for (I next = (place / span + 1) * span; next < size && next % reach != 0 && TARGET(next) == target; next += span) {
      const T value = VALUE(next);
      total = COMBINE(total, value);
    }
    if (reach < size) {
      partial[i] = total;
    } else {
      const I at = (line * targets + target) * inner + column;
      y[at] = COMBINE(y[at], total);
    })");
}

}  // namespace

Kernel PrepareScatter(KernelContext& context, Launch& launch, const Scatter& x) {
  Operand keys = Operand::Scratch(context, DType::kUInt64, x.count);
  Operand spare = Operand::Scratch(context, DType::kUInt64, x.count);
  std::vector<Kernel> kernels = {SortInGroups(launch, x, keys)};
  // It is held even if it does not run, so that a larger batch compiles nothing.
  const Kernel merge = MergeRuns(launch.cache(), kFirstRun, keys, spare);
  for (int64_t run = kFirstRun; run < x.count; run *= 2) {
    kernels.push_back(MergeRuns(launch.cache(), run, keys, spare));
    std::swap(keys, spare);
  }
  const Operand partial = Operand::Scratch(context, x.y.layout.dtype,
                                           x.count > kFanIn ? x.outer * x.count * x.inner : 0);
  for (int64_t span = 1; span == 1 || span < x.count; span *= kFanIn) {
    kernels.push_back(Join(launch.cache(), x, span, keys, partial));
  }
  return [merge, all = InSequence(std::move(kernels))](const KernelArgs& args) { all(args); };
}

}  // namespace ortt::gpu
