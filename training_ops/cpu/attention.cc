// Attention over blocks of queries. A block's scores stay in cache and are never stored, so the
// backward pass recomputes them.
#include "training_ops/definitions/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "training_ops/cpu/attention_keys.h"
#include "training_ops/cpu/kernels.h"
#include "training_ops/simd/gemm.h"
#include "training_ops/simd/random.h"
#include "training_ops/simd/rows.h"

namespace ortt::cpu {
namespace {

using enum attention::Input;

constexpr int64_t kBlock = 48;
constexpr int64_t kKeyStep = 16;
// A block meets this many keys at a time, so that they and their scores stay in cache.
constexpr int64_t kChunk = 256;

// The strides of a [batch, heads, rows, width] tensor whose rows are contiguous.
struct Heads {
  Dims strides;

  template <typename T>
  Strided<T> Of(T* data, int64_t batch, int64_t head) const {
    return {data + batch * strides[0] + head * strides[1], strides[2]};
  }
};

Heads InputHeads(KernelContext& context, int index) {
  const Layout layout = context.input(index);
  const bool is_contiguous = layout.strides.back() == 1 || layout.shape.back() == 1;
  return {is_contiguous ? layout.strides : context.RequireRowMajor(index).strides};
}

// Lays an output out as [batch, rows, heads, width], which the projections before and after
// attention can read without a copy.
Heads OutputHeads(KernelContext& context, int index) {
  return {context.ChooseOrder(index, ByPosition()).strides};
}

// Consecutive queries of one head. They attend to none but `keys` keys from `first_key` on.
struct Block {
  template <typename Visitor>
  void ForEachChunk(Visitor visit) const {
    int64_t start = 0;
    do {
      visit(Block{batch, head, first, rows, std::min(kChunk, keys - start), start});
    } while ((start += kChunk) < keys);
  }

  int64_t batch, head, first, rows, keys, first_key = 0;
};

// The operands and the computation of a block's scores, shared by the forward and backward kernels.
template <typename T>
struct Scores {
  Scores(KernelContext& context, bool by_key_head)
      : q(InputHeads(context, kQuery)),
        k(InputHeads(context, kKey)),
        v(InputHeads(context, kValue)),
        heads(context.input(kQuery).shape[1]),
        queries(context.input(kQuery).shape[2]),
        width(context.input(kQuery).shape[3]),
        key_heads(context.input(kValue).shape[1]),
        keys(context.input(kValue).shape[2]),
        value_width(context.input(kValue).shape[3]),
        pitch(RoundUp(std::min(keys, kChunk), kKeyStep) |
              kKeyStep),  // An odd multiple spreads rows over cache sets.
        scale(context.call()[kScale].constant()->ToScalar()),
        ratio(context.call()[kRatio].constant()->ToScalar()),
        stream(context.call().attributes.Int("stream", 0)),
        is_causal(context.call().attributes.Flag("is_causal")),
        tasks(context.input(kQuery).shape[0] * (by_key_head ? key_heads : heads)),
        parts(ChooseParts(context.threads())),
        workers(context.threads(), tasks * parts, queries / parts, keys, width),
        transposed_keys(context, TransposedSize(width), workers.size()),
        scaled_queries(context, kBlock * width, workers.size()),
        scores(context, kBlock * pitch, workers.size()),
        uniform(context, pitch + 2 * kRandomBlock, workers.size()) {
    if (!context.call()[kMask]) return;
    const Dims shape = {context.input(kQuery).shape[0], heads, queries, keys};
    mask_type = context.input(kMask).dtype;
    mask.strides = context.input(kMask).BroadcastStrides(shape);
    if (mask.strides[3] != 1) mask.strides = context.RequireRowMajor(kMask).BroadcastStrides(shape);
  }

  // If there are too few heads to keep the threads equally busy, each is cut into parts. A part
  // has to copy all the keys, so it gets at least two blocks.
  int64_t ChooseParts(int64_t threads) const {
    if (tasks >= 4 * threads) return 1;
    return std::clamp<int64_t>(queries / (2 * kBlock), 1, threads / std::gcd(tasks, threads));
  }

  // The parts take blocks in turn, which balances them under a causal mask.
  Region QueriesOf(int64_t part) const {
    Region rows;
    for (int64_t first = part * kBlock; first < queries; first += parts * kBlock)
      rows.Append(first, std::min(first + kBlock, queries));
    return rows;
  }

  // A head's rows lie far apart, where they miss the cache and evict each other. So the products
  // work on dense copies.
  Strided<T> Dense(Strided<const T> from, int64_t rows, int64_t columns, T* to,
                   T factor = 1) const {
    gemm.copy(from, rows, columns, {to, columns});
    if (factor != 1) loops.affine(to, rows * columns, 0, factor, 0, to);
    return {to, columns};
  }

  // Makes a matrix for each chunk of keys. Its rows end in zeros, so that products with it can take
  // whole vectors.
  void Transpose(Strided<const T> from, int64_t columns, T* to) const {
    for (int64_t start = 0; start < keys; start += kChunk) {
      const int64_t count = std::min(kChunk, keys - start);
      gemm.copy(from.From(start).Transposed(), columns, count, {to, pitch});
      for (int64_t row = 0; row < columns; ++row, to += pitch)
        std::fill(to + count, to + RoundUp(count, kKeyStep), 0);
    }
  }
  int64_t TransposedSize(int64_t columns) const { return CeilDiv(keys, kChunk) * columns * pitch; }
  Strided<const T> ChunkOf(const T* transposed, int64_t columns, const Block& chunk) const {
    return {transposed + chunk.first_key / kChunk * columns * pitch, pitch};
  }

  template <typename Element>
  const Element* MaskRow(const KernelArgs& args, const Block& block, int64_t row) const {
    return mask.Of(args.in<Element>(kMask), block.batch, block.head).Row(block.first + row) +
           block.first_key * mask.strides[3];
  }

  // Trailing keys that the mask hides from the whole block are left out of its products.
  Block Trimmed(const KernelArgs& args, Block block) const {
    if (is_causal) block.keys = std::min(keys, block.first + block.rows);
    if (mask_type == DType::kUnknown || mask.strides[3] == 0) return block;
    block.keys = mask_type == DType::kBool ? KeysSeen(args, block) : KeysWeighed(args, block);
    return block;
  }

  // Calls `visit(block)` on blocks that cover these queries of a head.
  template <typename Visitor>
  void ForEachBlock(const KernelArgs& args, int64_t batch, int64_t head, const Region& rows,
                    Visitor visit) const {
    for (const auto [begin, end] : rows) {
      for (int64_t first = begin; first < end; first += kBlock)
        visit(Trimmed(args, {batch, head, first, std::min(kBlock, end - first), keys}));
    }
  }

  int64_t KeysSeen(const KernelArgs& args, const Block& block) const {
    int64_t seen = 0;
    for (int64_t row = block.rows; row-- > 0 && seen < block.keys;) {
      const bool* flags = MaskRow<bool>(args, block, row);
      const auto* last = static_cast<const bool*>(memrchr(flags + seen, 1, block.keys - seen));
      if (last != nullptr) seen = std::min(block.keys, RoundUp(last - flags + 1, kKeyStep));
    }
    return seen;
  }

  int64_t KeysWeighed(const KernelArgs& args, const Block& block) const {
    int64_t seen = 0;
    for (int64_t row = mask.strides[2] == 0 ? 1 : block.rows; row-- > 0 && seen < block.keys;) {
      const T* biases = MaskRow<T>(args, block, row);
      const auto shows = [](T bias) { return !(bias <= kHiddenBias); };  // NaN is not skipped.
      if (std::count_if(biases + seen, biases + block.keys, shows) > 0) {
        int64_t end = block.keys;
        while (!shows(biases[end - 1])) --end;
        seen = std::min(block.keys, RoundUp(end, kKeyStep));
      }
      if (seen == 0 || !(loops.max(biases, seen) > kVisibleBias)) return block.keys;
    }
    return seen;
  }

  Strided<T> Compute(const KernelArgs& args, int worker, const Block& block) const {
    const Strided<T> result = {scores(args, worker), pitch};
    T* const scaled = scaled_queries(args, worker);
    if (block.first_key == 0) {
      Dense(q.Of(args.in<T>(kQuery), block.batch, block.head).From(block.first), block.rows, width,
            scaled, scale);
    }
    gemm.multiply({block.rows, RoundUp(block.keys, kKeyStep), width}, {scaled, width},
                  ChunkOf(transposed_keys(args, worker), width, block), result, false);
    for (int64_t row = 0; row < block.rows; ++row) {
      T* line = result.Row(row);
      if (mask_type != DType::kUnknown) ApplyMask(args, block, row, line);
      const int64_t seen =
          std::clamp<int64_t>(block.first + row + 1 - block.first_key, 0, block.keys);
      if (is_causal) std::fill(line + seen, line + block.keys, -INFINITY);
    }
    return result;
  }

  void ApplyMask(const KernelArgs& args, const Block& block, int64_t row, T* line) const {
    const bool is_bool = mask_type == DType::kBool;
    if (mask.strides[3] == 0 && is_bool) {
      if (!*MaskRow<bool>(args, block, row)) std::fill_n(line, block.keys, -INFINITY);
    } else if (mask.strides[3] == 0) {
      loops.affine(line, block.keys, 0, 1, *MaskRow<T>(args, block, row), line);
    } else if (is_bool) {
      loops.hide(line, MaskRow<bool>(args, block, row), block.keys);
    } else {
      loops.add(line, MaskRow<T>(args, block, row), block.keys);
    }
  }

  int64_t QueryIndex(const Block& block, int64_t row) const {
    return (block.batch * heads + block.head) * queries + block.first + row;
  }

  void Drop(const KernelArgs& args, int worker, const Block& block, int64_t row, const T* from,
            T* to) const {
    const float* numbers = DrawUniform({*args.in<int64_t>(kSeed), stream},
                                       QueryIndex(block, row) * keys + block.first_key, block.keys,
                                       uniform(args, worker));
    loops.drop(from, numbers, block.keys, ratio, to);
  }

  Heads q, k, v, mask;
  DType mask_type = DType::kUnknown;
  int64_t heads, queries, width, key_heads, keys, value_width, pitch;
  T scale;
  double ratio;
  int64_t stream;
  bool is_causal;
  int64_t tasks, parts;  // A task is a head of one sequence, or in backward a key head.
  Workers workers;
  ScratchArray<T> transposed_keys, scaled_queries, scores;
  ScratchArray<float> uniform;
  RowLoops<T> loops = RowLoops<T>::Find();
  GemmLoops<T> gemm = GemmLoops<T>::Find();
};

template <typename T>
class Forward {
 public:
  explicit Forward(KernelContext& context)
      : s_(context, /*by_key_head=*/false),
        y_(OutputHeads(context, 0)),
        statistics_(OutputHeads(context, 1)),
        items_(DeclareQueries(context)),
        values_(context, s_.keys * s_.value_width, s_.workers.size()),
        has_nan_rows_(context.call().attributes.Flag(attention::kHiddenRowsAreNan)) {}

  void operator()(const KernelArgs& args) const {
    const Region needed = items_->Needed(args);
    s_.workers.Share([&](int worker, int64_t item) {
      const int64_t batch = item / s_.parts / s_.heads, head = item / s_.parts % s_.heads;
      const Region rows = needed.Shifted(-batch * s_.queries) & s_.QueriesOf(item % s_.parts);
      if (rows.empty()) return;
      const int64_t key_head = head / (s_.heads / s_.key_heads);
      s_.Transpose(s_.k.Of(args.in<T>(kKey), batch, key_head), s_.width,
                   s_.transposed_keys(args, worker));
      const Strided<T> values = s_.Dense(s_.v.Of(args.in<T>(kValue), batch, key_head), s_.keys,
                                         s_.value_width, values_(args, worker));
      s_.ForEachBlock(args, batch, head, rows,
                      [&](const Block& block) { Run(args, worker, block, values); });
    });
    items_->FillSkipped(args);
  }

 private:
  // Each chunk is weighed against the largest score so far. When that grows, the earlier sums
  // shrink.
  void Run(const KernelArgs& args, int worker, const Block& block, Strided<const T> values) const {
    const Strided<T> y = y_.Of(args.out<T>(0), block.batch, block.head).From(block.first);
    std::array<T, kBlock> largest{}, sums{};
    largest.fill(-INFINITY);
    const auto shift = [&](int64_t row) { return largest[row] == -INFINITY ? 0 : largest[row]; };
    block.ForEachChunk([&](const Block& chunk) {
      const Strided<T> weights = s_.Compute(args, worker, chunk);
      for (int64_t row = 0; row < block.rows; ++row) {
        T* line = weights.Row(row);
        const T before =
            std::exchange(largest[row], std::max(s_.loops.max(line, chunk.keys), largest[row]));
        if (before != -INFINITY && before < largest[row]) {
          const T factor = std::exp(before - largest[row]);
          sums[row] *= factor;
          s_.loops.affine(y.Row(row), s_.value_width, 0, factor, 0, y.Row(row));
        }
        sums[row] += s_.loops.weigh(line, chunk.keys, shift(row), 1, line);
        if (s_.ratio > 0) s_.Drop(args, worker, chunk, row, line, line);
      }
      s_.gemm.multiply({block.rows, s_.value_width, chunk.keys}, weights,
                       values.From(chunk.first_key), y, chunk.first_key > 0);
    });
    for (int64_t row = 0; row < block.rows; ++row) {
      T* const statistics =
          statistics_.Of(args.out<T>(1), block.batch, block.head).Row(block.first + row);
      statistics[0] = shift(row);
      statistics[1] = sums[row] == 0 && !has_nan_rows_ ? 0 : 1 / sums[row];
      s_.loops.affine(y.Row(row), s_.value_width, 0, statistics[1], 0, y.Row(row));
    }
  }

  Scores<T> s_;
  Heads y_, statistics_;
  std::shared_ptr<const Items> items_;
  ScratchArray<T> values_;
  bool has_nan_rows_;
};

// All the query heads that share a key head go to the same worker, so that no two workers add to
// the same gradient. If a task has several parts, each keeps its own sums until all are done.
template <typename T>
class Gradient {
 public:
  explicit Gradient(KernelContext& context)
      : s_(context, /*by_key_head=*/true),
        y_(InputHeads(context, kResult)),
        statistics_(InputHeads(context, kStatistics)),
        dy_(InputHeads(context, kGradient)),
        dq_(OutputHeads(context, 0)),
        dk_(OutputHeads(context, 1)),
        dv_(OutputHeads(context, 2)),
        transposed_values_(context, s_.TransposedSize(s_.value_width), s_.workers.size()),
        d_scores_(context, kBlock * s_.pitch, s_.workers.size()),
        kept_(context, s_.pitch, s_.workers.size()),
        scaled_keys_(context, s_.keys * s_.width, s_.workers.size()),
        sums_(context, s_.keys * (s_.width + s_.value_width),
              s_.parts > 1 ? static_cast<int>(s_.tasks * s_.parts) : s_.workers.size()),
        results_(context, 2 * kBlock * s_.value_width, s_.workers.size()) {}

  void operator()(const KernelArgs& args) const {
    s_.workers.Share([&](int worker, int64_t item) {
      const int64_t task = item / s_.parts;
      const int64_t batch = task / s_.key_heads, key_head = task % s_.key_heads;
      const Strided<const T> keys = s_.k.Of(args.in<T>(kKey), batch, key_head);
      const Strided<T> sums = Sums(args, s_.parts > 1 ? item : worker);
      std::fill(sums.data, sums.Row(s_.keys), 0);
      const KeyHead shared = {
          s_.Dense(keys, s_.keys, s_.width, scaled_keys_(args, worker), s_.scale), sums,
          sums.At(0, s_.width)};
      s_.Transpose(keys, s_.width, s_.transposed_keys(args, worker));
      s_.Transpose(s_.v.Of(args.in<T>(kValue), batch, key_head), s_.value_width,
                   transposed_values_(args, worker));
      const int64_t group = s_.heads / s_.key_heads;
      const Region own = s_.QueriesOf(item % s_.parts);
      for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
        s_.ForEachBlock(args, batch, head, RowsWithGradient(args, batch, head, own),
                        [&](const Block& block) { Run(args, worker, block, shared); });
      }
      if (s_.parts == 1) Store(args, task, sums, 0, s_.keys);
    });
    if (s_.parts > 1) JoinParts(args);
  }

 private:
  struct KeyHead {
    Strided<T> scaled_keys, dk, dv;
  };

  Strided<T> Sums(const KernelArgs& args, int64_t index) const {
    return {sums_(args, static_cast<int>(index)), s_.width + s_.value_width};
  }

  void Store(const KernelArgs& args, int64_t task, Strided<const T> sums, int64_t first,
             int64_t count) const {
    const int64_t batch = task / s_.key_heads, key_head = task % s_.key_heads;
    s_.gemm.copy(sums.From(first), count, s_.width,
                 dk_.Of(args.out<T>(1), batch, key_head).From(first));
    s_.gemm.copy(sums.At(first, s_.width), count, s_.value_width,
                 dv_.Of(args.out<T>(2), batch, key_head).From(first));
  }

  // Each part joins one range of the keys.
  void JoinParts(const KernelArgs& args) const {
    s_.workers.Each([&](int64_t item) {
      const int64_t task = item / s_.parts, part = item % s_.parts;
      const int64_t first = s_.keys * part / s_.parts,
                    count = s_.keys * (part + 1) / s_.parts - first;
      const Strided<T> total = Sums(args, task * s_.parts);
      for (int64_t other = 1; other < s_.parts; ++other)
        s_.loops.add(total.Row(first), Sums(args, task * s_.parts + other).Row(first),
                     count * total.row_stride);
      Store(args, task, total, first, count);
    });
  }

  // Returns the queries whose result has a gradient, and writes zeros for the rest. Forward may
  // have skipped those, and then their statistics could overflow the weights.
  Region RowsWithGradient(const KernelArgs& args, int64_t batch, int64_t head,
                          const Region& queries) const {
    const Strided<const T> dy = dy_.Of(args.in<T>(kGradient), batch, head);
    Region rows;
    for (const auto [begin, end] : queries) {
      for (int64_t row = begin; row < end; ++row) {
        if (s_.loops.is_zero(dy.Row(row), s_.value_width)) {
          std::fill_n(dq_.Of(args.out<T>(0), batch, head).Row(row), s_.width, 0);
        } else {
          rows.Append(row, row + 1);
        }
      }
    }
    return rows;
  }

  void Run(const KernelArgs& args, int worker, const Block& block, const KeyHead& shared) const {
    const auto rows_of = [&](const Heads& heads, auto* data) {
      return heads.Of(data, block.batch, block.head).From(block.first);
    };
    T* const room = results_(args, worker);
    const Strided<T> y =
        s_.Dense(rows_of(y_, args.in<T>(kResult)), block.rows, s_.value_width, room);
    const Strided<T> dy =
        s_.Dense(rows_of(dy_, args.in<T>(kGradient)), block.rows, s_.value_width, y.Row(kBlock));
    const Strided<const T> statistics = rows_of(statistics_, args.in<T>(kStatistics));
    std::array<T, kBlock> totals{};
    for (int64_t row = 0; row < block.rows; ++row)
      totals[row] = s_.loops.dot(y.Row(row), dy.Row(row), s_.value_width);
    block.ForEachChunk([&](const Block& chunk) {
      const int64_t keys = chunk.keys, first_key = chunk.first_key;
      const Strided<T> weights = s_.Compute(args, worker, chunk);
      const Strided<T> d_scores = {d_scores_(args, worker), s_.pitch};
      s_.gemm.multiply({block.rows, RoundUp(keys, kKeyStep), s_.value_width}, dy,
                       s_.ChunkOf(transposed_values_(args, worker), s_.value_width, chunk),
                       d_scores, false);
      for (int64_t row = 0; row < block.rows; ++row) {
        T* kept = weights.Row(row);
        T* whole = s_.ratio > 0 ? kept_(args, worker) : kept;
        s_.loops.weigh(kept, keys, statistics.Row(row)[0], statistics.Row(row)[1], whole);
        if (s_.ratio > 0) s_.Drop(args, worker, chunk, row, whole, kept);
        s_.loops.softmax_gradient(whole, kept, totals[row], keys, d_scores.Row(row));
      }
      s_.gemm.multiply({keys, s_.value_width, block.rows}, weights.Transposed(), dy,
                       shared.dv.From(first_key), true);
      s_.gemm.multiply({keys, s_.width, block.rows}, d_scores.Transposed(),
                       {s_.scaled_queries(args, worker), s_.width}, shared.dk.From(first_key),
                       true);
      s_.gemm.multiply({block.rows, s_.width, keys}, d_scores, shared.scaled_keys.From(first_key),
                       rows_of(dq_, args.out<T>(0)), first_key > 0);
    });
  }

  Scores<T> s_;
  Heads y_, statistics_, dy_, dq_, dk_, dv_;
  ScratchArray<T> transposed_values_, d_scores_, kept_;
  ScratchArray<T> scaled_keys_, sums_;  // A row of `sums_` has a key's dk and then its dv.
  ScratchArray<T> results_;             // Room for a block of y and of dy.
};

}  // namespace

void AddAttentionKernels(KernelTable& table) {
  table["ortt::Attention"] =
      ForFloats([]<typename T>(T, KernelContext& c) { return Forward<T>(c); });
  table["ortt::AttentionGrad"] =
      ForFloats([]<typename T>(T, KernelContext& c) { return Gradient<T>(c); });
}

}  // namespace ortt::cpu
