#include "training_ops/gpu/attention.h"

#include <algorithm>
#include <array>

#include "core/base/switches.h"

namespace ortt::gpu {
namespace {

using enum attention::Input;

// A lane holds a whole row of the result in its registers.
bool SuitsTiles(const Call& call) {
  constexpr int64_t kMostRowBytes = 512;
  const int64_t width = std::max(call[kQuery].shape()[3], call[kValue].shape()[3]);
  return width * SizeOf(Working(call[kQuery].dtype())) <= kMostRowBytes &&
         IsEnabled("attention-tiles");
}

Kernel Attend(KernelContext& context, KernelCache& cache) {
  const bool has_tiles = SuitsTiles(context.call());
  context.NameMethod(has_tiles ? "tiles" : "products");
  return has_tiles ? AttendInTiles(context, cache) : AttendByProducts(context, cache);
}

bool TakesAttention(const Call& call, const Capabilities&) {
  const auto is_half = [](Value input) { return input && IsHalf(input.dtype()); };
  return IsFloat(call[kQuery].dtype()) &&
         (SuitsTiles(call) || std::ranges::none_of(call.inputs, is_half)) &&
         std::ranges::all_of(std::array{kQuery, kKey, kValue}, [&](int input) {
           const int64_t count = Product(call[input].shape());
           return count > 0 && count <= INT32_MAX;
         });
}

}  // namespace

void DefineScores(Launch& launch, const KernelContext& context) {
  const Call& call = context.call();
  const DType dtype = Working(call[kQuery].dtype());
  const Dims scores = Join(SubDims(call[kQuery].shape(), 0, 3), Dims{call[kKey].shape()[2]});
  launch.Type("T", dtype)
      .Size("heads", scores[1])
      .Size("queries", scores[2])
      .Size("keys", scores[3]);
  launch.Number("scale", Tensor::Scalar(dtype, call[kScale].constant()->ToScalar()));
  DefineDropout(launch, context, kSeed, kRatio);
  std::string score = "(product) * scale";
  if (call[kMask]) {
    const Dims strides = context.input(kMask).BroadcastStrides(scores);
    launch.Floats("mask", Operand::Input(context, kMask));
    for (size_t axis = 0; axis < 4; ++axis) launch.Size(Format("mask{}", axis), strides[axis]);
    const std::string mask = "GET(mask, (b) * mask0 + (h) * mask1 + (i) * mask2 + (j) * mask3)";
    score = call[kMask].dtype() == DType::kBool ? Format("({} != 0 ? {} : -ENDLESS)", mask, score)
                                                : score + " + " + mask;
  }
  if (call.attributes.Flag("is_causal")) score = "(j) > (i) ? -ENDLESS : " + score;
  launch.Define("SCORE(product, b, h, i, j)", "(" + score + ")");
  launch.Define("ZEROES_HIDDEN_ROWS",
                call.attributes.Flag(attention::kHiddenRowsAreNan) ? "0" : "1");
}

void AddAttentionKernels(KernelTable& table) {
  table["ortt::Attention"] =
      table["ortt::AttentionGrad"] = {Attend, TakesAttention, /*takes_halves=*/true};
}

}  // namespace ortt::gpu
