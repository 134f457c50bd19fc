// Attention with no stored scores. Each lane owns a query or a key, and sums its row of one result
// in registers. The work-group brings the other side into local memory one tile of rows at a time.
// Backward has a launch for each of its three results, so it needs no atomics.
#include <algorithm>

#include "training_ops/gpu/attention.h"

namespace ortt::gpu {
namespace {

// The code of one result. It can use the query `i` of the head `h`, its index `q` among all
// queries, and the key `j`.
struct TiledResult {
  const char* title;
  int output;
  bool owns_queries;
  bool needs_slopes;   // The products of dy and the values.
  const char* start;   // Runs once, in the lanes that own a row.
  const char* weigh;   // Turns each `scores[t]` of a tile into the weight of that row of...
  const char* tile;    // ...this tile, which is `for_scores` or `for_slopes`.
  const char* finish;  // May change `factor`, by which the sums are multiplied.
};

constexpr TiledResult kAttended = {"Attention",
                                   0,
                                   true,
                                   false,
                                   "",
                                   R"(T top = largest;
    FOR_TILE { scores[t] = PAIR_EXISTS ? SCORE(scores[t], b, h, QUERY, KEY) : -ENDLESS; top = LARGER(top, scores[t]); }
    const T shift = top == -ENDLESS ? 0 : top, fading = exp(largest - shift);
    largest = top;
    total *= fading;
    FOR_VECTOR(RESULT_WIDTH) sums[e] *= fading;
    FOR_TILE { scores[t] = exp(scores[t] - shift); total += scores[t]; scores[t] *= KEPT((u64)FLAT * keys + KEY); })",
                                   "for_slopes",
                                   R"(factor = total == 0 && ZEROES_HIDDEN_ROWS ? 0 : 1 / total;
    SET(statistics, 2 * own_flat, largest == -ENDLESS ? 0 : largest);
    SET(statistics, 2 * own_flat + 1, factor);)"};

constexpr const char* kScoreGradients = R"(
    FOR_TILE scores[t] = !PAIR_EXISTS ? 0 : WEIGHT * (slopes[t] * KEPT((u64)FLAT * keys + KEY) - means[FLAT]);)";

// A query's mean slope under its weights is the product of its result and that result's gradient.
constexpr TiledResult kQueryGradient = {"AttentionGradQuery",
                                        0,
                                        true,
                                        true,
                                        R"(T mean = 0;
    for (I d = 0; d < VALUE_WIDTH; ++d) mean = fma((T)GET(dy, ROW(dy, own_head, own) + d), (T)GET(y, ROW(y, own_head, own) + d), mean);
    means[own_flat] = mean;)",
                                        kScoreGradients,
                                        "for_scores",
                                        "factor = scale;"};

constexpr TiledResult kKeyGradient = {
    "AttentionGradKey", 1, false, true, "", kScoreGradients, "for_scores", "factor = scale;"};

constexpr TiledResult kValueGradient = {
    "AttentionGradValue",
    2,
    false,
    false,
    "",
    "FOR_TILE scores[t] = !PAIR_EXISTS ? 0 : WEIGHT * KEPT((u64)FLAT * keys + KEY);",
    "for_slopes",
    ""};

class TiledAttention {
 public:
  TiledAttention(KernelContext& context, KernelCache& cache)
      : context_(context),
        cache_(cache),
        key_width_(context.input(attention::kKey).shape[3]),
        value_width_(context.input(attention::kValue).shape[3]),
        vector_(key_width_ % 4 == 0 && value_width_ % 4 == 0 ? 4 : 1) {}

  Kernel Forward() { return Compute(kAttended); }

  Kernel Backward() {
    const Layout query = context_.input(attention::kQuery);
    means_ = Operand::Scratch(context_, Working(query.dtype), query.count() / key_width_);
    return InSequence({Compute(kQueryGradient), Compute(kKeyGradient), Compute(kValueGradient)});
  }

 private:
  // Declares a tensor for ROW(name, head, row), the offset of a row in the batch `b`.
  static void DeclareRows(Launch& launch, const std::string& name, const Layout& layout) {
    for (size_t axis = 0; axis < 3; ++axis)
      launch.Size(Format("{}{}", name, axis), layout.strides[axis]);
  }

  void DeclareInput(Launch& launch, const std::string& name, int index) const {
    const Dims strides = context_.input(index).strides;
    const auto is_whole = [&](int64_t stride) { return stride % vector_ == 0; };
    if (strides[3] != 1 || !std::ranges::all_of(SubDims(strides, 0, 3), is_whole))
      context_.RequireRowMajor(index);
    DeclareRows(launch.Vectors(name, Operand::Input(context_, index), vector_), name,
                context_.input(index));
  }

  Launch Declare(const TiledResult& x) const {
    Launch launch(cache_, x.title);
    DefineScores(launch, context_);
    DeclareInput(launch, "query", attention::kQuery);
    DeclareInput(launch, "key", attention::kKey);
    DeclareInput(launch, "value", attention::kValue);
    if (means_) {
      DeclareInput(launch, "y", attention::kResult);
      DeclareInput(launch, "dy", attention::kGradient);
      launch.Pointer("means", *means_);
    }
    launch.Floats("statistics", means_ ? Operand::RowMajor(context_, attention::kStatistics)
                                       : Operand::Output(context_, 1));
    if (const Dims order = context_.PreferredOrder(x.output); !order.empty() && order.back() == 3)
      context_.ChooseOrder(x.output, order);
    const Operand result = Operand::Output(context_, x.output);
    DeclareRows(launch.Floats("result", result), "result", result.layout);

    const int64_t row_bytes = (key_width_ + value_width_) * SizeOf(Working(result.layout.dtype));
    const auto number = [&](const char* name, int64_t value) {
      launch.Define(name, std::to_string(value));
    };
    number("TILE", row_bytes <= 512 ? 32 : 16);
    number("STEP", vector_);
    number("KEY_WIDTH", key_width_);
    number("VALUE_WIDTH", value_width_);
    number("RESULT_WIDTH", result.layout.shape[3]);
    number("OWNS_QUERIES", int64_t{x.owns_queries});
    number("IS_CAUSAL", int64_t{context_.call().attributes.Flag("is_causal")});
    return launch
        .Size("sharers",
              context_.input(attention::kQuery).shape[1] / context_.input(attention::kKey).shape[1])
        .Define("ROW(name, head, row)", "(b * name##0 + (head) * name##1 + (row) * name##2)")
        .Define("FOR_TILE", "UNROLL for (int t = 0; t < TILE; ++t)")
        .Define("QUERY", x.owns_queries ? "own" : "(first + t)")
        .Define("KEY", x.owns_queries ? "(first + t)" : "own")
        .Define("FLAT", "((b * heads + h) * queries + QUERY)")
        .Define("PAIR_EXISTS", "(first + t < others)")
        .Define("WEIGHT",
                "(exp(SCORE(scores[t], b, h, QUERY, KEY) - GET(statistics, 2 * FLAT)) * "
                "GET(statistics, 2 * FLAT + 1))");
  }

  // Rows past the end are zeros.
  static std::string Load(const char* tile, const char* from, const char* width) {
    return Format(R"(
      for (I at = LANE; at < TILE * {2}; at += LANES) {{
        const I t = at / {2}, d = at % {2};
        {0}[t][d] = first + t < others ? GET({1}, ROW({1}, other_head, first + t) + d) : 0;
      }})",
                  tile, from, width);
  }

  // The products of the lane's own row with each row of a tile.
  static std::string Products(const char* into, const char* own, const char* tile,
                              const char* width) {
    return Format(R"(
      T {0}[TILE] = {{0}};
      for (I d = 0; d < {3}; d += STEP) {{
        const {1}_vector part = VECTOR({1}, ROW({1}, own_head, own) + d);
        FOR_TILE FOR_VECTOR(STEP) {0}[t] = fma((T){1}_widened(part.at[e]), {2}[t][d + e], {0}[t]);
      }})",
                  into, own, tile, width);
  }

  // Under a causal mask, a group leaves out the tiles that none of its rows can see.
  Kernel Compute(const TiledResult& x) const {
    Launch launch = Declare(x);
    const std::string loads = Load("for_scores", x.owns_queries ? "key" : "query", "KEY_WIDTH") +
                              Load("for_slopes", x.owns_queries ? "value" : "dy", "VALUE_WIDTH");
    std::string products =
        Products("scores", x.owns_queries ? "query" : "key", "for_scores", "KEY_WIDTH");
    if (x.needs_slopes)
      products += Products("slopes", x.owns_queries ? "dy" : "value", "for_slopes", "VALUE_WIDTH");
    const Dims shape = context_.output(x.output).shape;
    return InOwnLaunch(
        launch.ForGroups({shape[2], 1, shape[0] * shape[1]},
                         Format(R"(
      LOCAL T for_scores[TILE][KEY_WIDTH] __attribute__((aligned(16)));
      LOCAL T for_slopes[TILE][VALUE_WIDTH] __attribute__((aligned(16)));
      const I owners = OWNS_QUERIES ? queries : keys, others = OWNS_QUERIES ? keys : queries;
      const I own_heads = OWNS_QUERIES ? heads : heads / sharers, blocks = (owners + LANES - 1) / LANES;
      const I b = GROUP / blocks / own_heads, own_head = GROUP / blocks % own_heads;
      const I first_own = GROUP % blocks * LANES, own = first_own + LANE;
      const I own_flat = (b * own_heads + own_head) * owners + own;
      const I begin = IS_CAUSAL && !OWNS_QUERIES ? first_own : 0;
      const I end = IS_CAUSAL && OWNS_QUERIES ? SMALLER(others, first_own + LANES) : others;
      T sums[RESULT_WIDTH] = {{0}}, largest = -ENDLESS, total = 0, factor = 1;
      if (own < owners) {{ {} }}
      for (I sharer = 0; sharer < (OWNS_QUERIES ? 1 : sharers); ++sharer) {{
        const I h = OWNS_QUERIES ? own_head : own_head * sharers + sharer;
        const I other_head = OWNS_QUERIES ? h / sharers : h;
        for (I first = begin; first < end; first += TILE) {{
          {}
          BARRIER;
          if (own < owners) {{
            {}
            {}
            FOR_TILE FOR_VECTOR(RESULT_WIDTH) sums[e] = fma(scores[t], {}[t][e], sums[e]);
          }}
          BARRIER;
        }}
      }}
      if (own < owners) {{
        {}
        FOR_VECTOR(RESULT_WIDTH) SET(result, ROW(result, own_head, own) + e, sums[e] * factor);
      }})",
                                x.start, loads, products, x.weigh, x.tile, x.finish)));
  }

  KernelContext& context_;
  KernelCache& cache_;
  int64_t key_width_, value_width_, vector_;
  std::optional<Operand> means_;  // In backward, each query's mean slope.
};

}  // namespace

Kernel AttendInTiles(KernelContext& context, KernelCache& cache) {
  TiledAttention tiles(context, cache);
  return context.call().op == "ortt::Attention" ? tiles.Forward() : tiles.Backward();
}

}  // namespace ortt::gpu
