// Keeps half tensors as they are, so that no widened copy of them is made or saved.
#include <array>

#include "training_ops/definitions/products.h"
#include "training_ops/definitions/projected_loss.h"
#include "training_ops/passes/rules.h"

namespace ortt {
namespace {

// The half tensor that `wide` was cast from, under the same views.
Value Narrowed(M m, Value wide) {
  Call call = m.Producer(wide).value();
  if (call.op == "Cast") return call[0];
  call.inputs[0] = Narrowed(m, call[0]);
  return call.builder->Emit(call)[0];
}

}  // namespace

// Backward saves a copy whole, but saves the half tensor in place of a cast. An adapter's float32
// input is such a copy.
Rules WidenedCopyRules(const PassContext& context) {
  const Pattern half = AnyHalf(), wide = Apply("Cast", half);
  return {{
      .pattern = Apply("ortt::Clone", wide),
      .conditions = {HasType(wide, DType::kFloat32, "the copy is float32"),
                     {"nobody can change the half tensor",
                      [=, facts = context.facts](M m) { return !facts->IsExposed(m[half]); }}},
      .replacement = [=](M m) { return Cast(m[half], DType::kFloat32); },
  }};
}

// An embedding widens the rows that it has picked, and not its whole table.
Rules HalfTableRules(const PassContext&) {
  const Pattern table = AnyHalf(), wide = Apply("Cast", table), indices;
  const Pattern rows = Apply("Gather", wide, indices);
  return {{
      .pattern = rows,
      .conditions = {HasType(rows, DType::kFloat32, "the rows are float32")},
      .replacement =
          [=](M m) {
            return Cast(Op("Gather", {m[table], m[indices]}, m.call(rows).attributes),
                        DType::kFloat32);
          },
      .may_share = true,
  }};
}

// Sums and the result stay float32, so reading the halves themselves changes no value.
Rules HalfProductRules(const PassContext& context) {
  const Pattern half_a = AnyHalf(), half_b = AnyHalf();
  const std::array wide = {Apply("Cast", half_a), Apply("Cast", half_b)};
  const Pattern a = Viewed(context.registry, wide[0]), b = Viewed(context.registry, wide[1]);
  const auto product_of = [](const Pattern& left, const Pattern& right) {
    return Either(Apply("MatMul", left, right), Apply(kFusedMatMul, left, right));
  };
  const auto narrowing = [&](const Pattern& product, const std::vector<int>& operands) {
    return Rule{.pattern = product,
                .conditions = {HasType(product, DType::kFloat32, "the product is float32")},
                .replacement =
                    [=](M m) {
                      Call call = m.call(product);
                      for (const int index : operands)
                        call.inputs[index] = Narrowed(m, call[index]);
                      call.op = kFusedMatMul;
                      return call.builder->Emit(call)[0];
                    },
                .may_share = true};
  };
  Rule both = narrowing(product_of(a, b), {0, 1});
  const Pattern features, projected = Apply(kProjectedLoss, features, b);
  const Rule loss = {
      .pattern = projected,
      .conditions = {HasType(half_b, DType::kBFloat16, "the weights are bfloat16"),
                     {"the features and the logits are bfloat16",
                      [=](M m) { return m.call(projected).attributes.Flag(kInBFloat16); }}},
      .replacement =
          [=](M m) {
            Call call = m.call(projected);
            call.inputs[0] = Cast(m[features], DType::kBFloat16);
            call.inputs[1] = Narrowed(m, m[b]);
            return call.builder->Emit(call)[0];
          },
      .may_share = true};
  if (context.device->has_packed_products)
    return {both, narrowing(product_of(a, {}), {0}), narrowing(product_of({}, b), {1}), loss};
  both.conditions.push_back({"both operands come from one half type",
                             [=](M m) { return m[half_a].dtype() == m[half_b].dtype(); }});
  both.conditions.push_back(
      {"the device multiplies that type faster",
       [=, device = context.device](M m) { return device->multiplies_halves(m[half_a].dtype()); }});
  return {both, loss};
}

}  // namespace ortt
