#include "training_ops/cpu/attention_keys.h"

#include <algorithm>

#include "training_ops/definitions/attention.h"

namespace ortt::cpu {
namespace {

using enum attention::Input;

class SeenKeys {
 public:
  explicit SeenKeys(const KernelContext& context)
      : shape_(context.input(kQuery).shape),
        is_causal_(context.call().attributes.Flag("is_causal")) {
    shape_.back() = context.input(kKey).shape[2];
    if (!context.call()[kMask]) return;
    mask_type_ = context.input(kMask).dtype;
    strides_ = context.input(kMask).BroadcastStrides(shape_);
  }

  // Both the queries and the result number positions through the batch. `mask` may be null.
  Region operator()(const Region& queries, const void* mask) const {
    const int64_t rows = shape_[2], keys = shape_[3];
    Region seen;
    for (int64_t batch = 0; batch < shape_[0]; ++batch) {
      const Region own = queries.Shifted(-batch * rows) & Region(0, rows);
      if (own.empty()) continue;
      const int64_t most = KeysOf(own[own.count()] - 1);
      const Region found = !mask || strides_[3] != 1 ? Region(0, most) : Shown(mask, batch, own);
      for (const auto [begin, end] : found) seen.Append(batch * keys + begin, batch * keys + end);
    }
    return seen;
  }

 private:
  int64_t KeysOf(int64_t row) const {
    return is_causal_ ? std::min(row + 1, shape_[3]) : shape_[3];
  }

  Region Shown(const void* mask, int64_t batch, const Region& rows) const {
    std::vector<uint8_t> is_seen(shape_[3]);
    // If the queries share their row of the mask, the first stands for the others.
    const bool rows_differ = strides_[2] != 0 || is_causal_;
    for (int64_t head = 0; head < (strides_[1] == 0 ? 1 : shape_[1]); ++head) {
      for (const auto [begin, end] : rows_differ ? rows : Region(0, 1)) {
        for (int64_t row = begin; row < end; ++row) {
          const int64_t offset = batch * strides_[0] + head * strides_[1] + row * strides_[2];
          Mark(mask, offset, std::span(is_seen).first(KeysOf(row)));
        }
      }
    }
    return Region::Where(shape_[3], [&](int64_t key) { return is_seen[key] != 0; });
  }

  void Mark(const void* mask, int64_t offset, std::span<uint8_t> is_seen) const {
    if (mask_type_ == DType::kBool) {
      const uint8_t* flags = static_cast<const uint8_t*>(mask) + offset;
      std::transform(is_seen.begin(), is_seen.end(), flags, is_seen.begin(), std::bit_or());
      return;
    }
    VisitFloat(mask_type_, [&]<typename T>(T) {
      const std::span biases(static_cast<const T*>(mask) + offset, is_seen.size());
      const bool is_blind =
          std::ranges::none_of(biases, [](T bias) { return bias > kVisibleBias; });
      for (size_t key = 0; key < biases.size(); ++key)
        is_seen[key] |= static_cast<uint8_t>(is_blind | !(biases[key] <= kHiddenBias));
    });
  }

  Dims shape_;  // Of the scores.
  bool is_causal_;
  DType mask_type_ = DType::kUnknown;
  Dims strides_;
};

}  // namespace

std::shared_ptr<const Items> DeclareQueries(KernelContext& context) {
  const auto by_position = [](const Layout& layout) { return layout.Permuted(ByPosition()); };
  const Layout q = by_position(context.input(kQuery));
  const int64_t count = q.shape[0] * q.shape[1];
  auto items = std::make_shared<const Items>(
      count, Items::Inputs{q},
      std::vector{by_position(context.output(0)), by_position(context.output(1))},
      context.threads());
  const bool has_mask = !!context.call()[kMask];
  const auto rule = [=, seen = SeenKeys(context), k = by_position(context.input(kKey)),
                     v = by_position(context.input(kValue))](const KernelArgs& args,
                                                             std::span<const Region> outputs) {
    Demand demand = items->DemandFor(outputs);
    const Region keys =
        seen(demand.items.value_or(Region(0, count)), has_mask ? args.in(kMask) : nullptr);
    demand.inputs.resize(kValue + 1);
    demand.inputs[kKey] = Footprint(k, keys.Scaled(k.shape[2] * k.shape[3]));
    demand.inputs[kValue] = Footprint(v, keys.Scaled(v.shape[2] * v.shape[3]));
    return demand;
  };
  context.SetDemandRule(rule, has_mask ? std::vector<int>{kMask} : std::vector<int>());
  return items;
}

}  // namespace ortt::cpu
