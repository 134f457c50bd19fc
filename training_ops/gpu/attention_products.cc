// Attention for wide heads: BLAS products, with one kernel between them for scaling, masking,
// softmax and dropout. Scores are computed for a bounded number of heads at a time, and again in
// backward.
#include <algorithm>

#include "training_ops/gpu/attention.h"
#include "training_ops/gpu/reduction.h"

namespace ortt::gpu {
namespace {

using enum attention::Input;

constexpr int64_t kMostScores = int64_t{1} << 26;

// A range of consecutive key heads. The queries of all the heads that share a key head form the
// rows of one matrix.
class Block {
 public:
  Block(KernelContext& context, KernelCache& cache, int64_t first, int64_t count)
      : context_(context), cache_(cache), first_(first), count_(count) {}

  // A tensor viewed as one matrix for each key head.
  struct Side {
    Operand operand;
    int64_t rows, columns;
    bool is_transposed = false;

    Side Transposed() const { return {operand, columns, rows, !is_transposed}; }
    Matrices AsMatrices() const {
      return {is_transposed ? rows : columns, rows * columns, is_transposed};
    }
  };

  Side Input(int index) const { return Of(Operand::RowMajor(context_, index)); }
  Side Output(int index) const { return Of(Operand::Output(context_, index)); }
  Side Scores(const Operand& scratch) const {
    return {scratch, Input(kQuery).rows, Input(kKey).rows};
  }

  Kernel Times(const Side& a, const Side& b, const Side& c) const {
    return Multiply(cache_.driver(),
                    {c.operand.layout.dtype, count_, a.rows, b.columns, a.columns, a.AsMatrices(),
                     b.AsMatrices(), c.AsMatrices()},
                    a.operand, b.operand, c.operand);
  }

  // Runs `body` on each row of scores. In addition to the names that ForRows defines, it can use
  // `q` (the row's index among all queries), `start` (the row's offset in the scratch arrays),
  // `ROW_SCORE(j)` and `KEPT(index)`.
  Kernel ForQueries(Launch& launch, const Side& scores, const std::string& body) const {
    DefineScores(launch, context_);
    launch.Pointer("scores", scores.operand).Size("first", first_ * scores.rows);
    launch.Define("ROW_SCORE(j)", "SCORE(scores[start + j], head / heads, head % heads, query, j)");
    return ForRows(launch, count_ * scores.rows, scores.columns, R"(
      const I q = first + row, start = row * row_size, head = q / queries, query = q % queries;
    )" + body);
  }

 private:
  Side Of(const Operand& whole) const {
    const Dims& shape = whole.layout.shape;
    const int64_t rows = shape[1] / context_.input(kKey).shape[1] * shape[2];
    return {whole.Shifted(first_ * rows * shape[3]), rows, shape[3]};
  }

  KernelContext& context_;
  KernelCache& cache_;
  int64_t first_, count_;
};

struct Blocks {
  explicit Blocks(const KernelContext& context) {
    const Dims query = context.input(kQuery).shape;
    const Dims key = context.input(kKey).shape;
    const int64_t scores_of_one = query[1] / key[1] * query[2] * key[2];
    key_heads = key[0] * key[1];
    size = std::clamp<int64_t>(kMostScores / scores_of_one, 1, key_heads);
    scores = size * scores_of_one;
  }

  template <typename Steps>
  Kernel Each(KernelContext& context, KernelCache& cache, Steps steps) const {
    std::vector<Kernel> kernels;
    for (int64_t first = 0; first < key_heads; first += size) {
      kernels.push_back(
          InSequence(steps(Block(context, cache, first, std::min(size, key_heads - first)))));
    }
    return InSequence(std::move(kernels));
  }

  int64_t key_heads, size, scores;
};

Kernel Forward(KernelContext& context, KernelCache& cache) {
  const Blocks blocks(context);
  const Operand scratch = Operand::Scratch(context, context.input(kQuery).dtype, blocks.scores);
  return blocks.Each(context, cache, [&](const Block& block) -> std::vector<Kernel> {
    const Block::Side scores = block.Scores(scratch);
    Launch launch(cache, "AttentionWeights");
    launch.Pointer("statistics", Operand::Output(context, 1));
    return {block.Times(block.Input(kQuery), block.Input(kKey).Transposed(), scores),
            block.ForQueries(launch, scores, R"(
              T largest = -ENDLESS;
              FOR_ROW(j) {
                const T score = scores[start + j] = ROW_SCORE(j);
                largest = LARGER(largest, score);
              }
              COMBINE_ROW(largest, LARGER);
              const T shift = largest == -ENDLESS ? 0 : largest;
              T sum = 0;
              FOR_ROW(j) sum += exp(scores[start + j] - shift);
              COMBINE_ROW(sum, PLUS);
              const T share = sum == 0 && ZEROES_HIDDEN_ROWS ? 0 : 1 / sum;
              FOR_ROW(j) scores[start + j] = exp(scores[start + j] - shift) * share * KEPT((u64)q * row_size + j);
              if (size > 0 && member == 0) {
                statistics[2 * q] = shift;
                statistics[2 * q + 1] = share;
              })"),
            block.Times(scores, block.Input(kValue), block.Output(0))};
  });
}

Kernel Gradient(KernelContext& context, KernelCache& cache) {
  const Blocks blocks(context);
  const Operand scratch = Operand::Scratch(context, context.input(kQuery).dtype, 2 * blocks.scores);
  return blocks.Each(context, cache, [&](const Block& block) -> std::vector<Kernel> {
    const Block::Side scores = block.Scores(scratch);
    const Block::Side slopes = block.Scores(scratch.Shifted(blocks.scores));
    const Block::Side dy = block.Input(kGradient);
    Launch launch(cache, "AttentionSlopes");
    launch.Pointer("statistics", Operand::RowMajor(context, kStatistics))
        .Pointer("slopes", slopes.operand);
    return {block.Times(block.Input(kQuery), block.Input(kKey).Transposed(), scores),
            block.Times(dy, block.Input(kValue).Transposed(), slopes),
            block.ForQueries(launch, scores, R"(
              T total = 0;
              FOR_ROW(j) {
                const T weight = scores[start + j] = exp(ROW_SCORE(j) - statistics[2 * q]) * statistics[2 * q + 1];
                slopes[start + j] *= weight * KEPT((u64)q * row_size + j);
                total += slopes[start + j];
              }
              COMBINE_ROW(total, PLUS);
              FOR_ROW(j) {
                slopes[start + j] = (slopes[start + j] - scores[start + j] * total) * scale;
                scores[start + j] *= KEPT((u64)q * row_size + j);
              })"),
            block.Times(slopes, block.Input(kKey), block.Output(0)),
            block.Times(slopes.Transposed(), block.Input(kQuery), block.Output(1)),
            block.Times(scores.Transposed(), dy, block.Output(2))};
  });
}

}  // namespace

Kernel AttendByProducts(KernelContext& context, KernelCache& cache) {
  return context.call().op == "ortt::Attention" ? Forward(context, cache)
                                                : Gradient(context, cache);
}

}  // namespace ortt::gpu
