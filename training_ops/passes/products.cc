// Moves work around a matrix product into the product's kernel.
#include "training_ops/definitions/products.h"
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

// The kernel adds the bias while the product's tile is still in cache.
Rules BiasRules(const PassContext& context) {
  if (!context.device->adds_bias_in_products) return {};
  const Pattern a, b, bias;
  const Pattern product = Apply("MatMul", a, b);
  return {{
      .pattern = product + bias,
      .conditions = {HasType(product, DType::kFloat32, "the product is float32"),
                     {"the bias is one row",
                      [=](M m) { return m[bias].shape() == Dims{m[product].shape().back()}; }}},
      .replacement =
          [=](M m) {
            m.NameAfter(product);
            return Op(kFusedMatMul, {m[a], m[b], m[bias]});
          },
  }};
}

// Sums and the result stay float32, so reading the halves themselves changes no value.
Rules HalfProductRules(const PassContext& context) {
  const auto widened = [&registry = context.registry](const Pattern& half) {
    return Pattern::Through([&](const Node& node) { return !!registry.Get(node.op).view; },
                            Apply("Cast", half));
  };
  const auto is_half = [](Value x) { return IsHalf(x.dtype()); };
  const Pattern half_a = Pattern::Satisfying("a half tensor", is_half);
  const Pattern half_b = Pattern::Satisfying("a half tensor", is_half);
  const Pattern a = widened(half_a), b = widened(half_b);
  const auto product_of = [](const Pattern& left, const Pattern& right) {
    return Either(Apply("MatMul", left, right), Apply(kFusedMatMul, left, right));
  };
  const auto narrowing = [](const Pattern& product, const std::vector<int>& operands) -> Rule {
    return {.pattern = product,
            .conditions = {HasType(product, DType::kFloat32, "the product is float32")},
            .replacement =
                [=](M m) {
                  Call call = m.call(product);
                  for (const int index : operands) call.inputs[index] = Narrowed(m, call[index]);
                  return Op(kFusedMatMul, call.inputs, call.attributes);
                },
            .may_share = true};
  };
  Rule both = narrowing(product_of(a, b), {0, 1});
  if (context.device->widens_halves)
    return {both, narrowing(product_of(a, {}), {0}), narrowing(product_of({}, b), {1})};
  both.conditions.push_back({"both operands come from one half type",
                             [=](M m) { return m[half_a].dtype() == m[half_b].dtype(); }});
  both.conditions.push_back(
      {"the device multiplies that type faster",
       [=, device = context.device](M m) { return device->multiplies_halves(m[half_a].dtype()); }});
  return {both};
}

}  // namespace ortt
