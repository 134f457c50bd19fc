// The rules that apply only on a GPU.
#include "training_ops/definitions/products.h"
#include "training_ops/passes/rules.h"

namespace ortt {
namespace {

// cuBLASLt adds the bias before it rounds, as eager does. Its fast kernels need rows of 16 bytes.
Rule BiasBeforeRounding(const DeviceTraits& device) {
  const Pattern a = AnyHalf(), b, bias = AnyHalf(), wide_bias = Apply("Cast", bias);
  const Pattern product = Apply(kFusedMatMul, a, b), rounded = Apply("Cast", product + wide_bias);
  return {
      .pattern = rounded,
      .conditions = {{"all have one half type",
                      [=](M m) {
                        return m[bias].dtype() == m[a].dtype() &&
                               m[rounded].dtype() == m[a].dtype();
                      }},
                     {"the product has no bias yet", [=](M m) { return !m.call(product)[2]; }},
                     {"the bias is one row of a product with one matrix",
                      [=](M m) {
                        return m[a].rank() > 1 && m[b].rank() == 2 &&
                               m[bias].shape() == Dims{m[b].shape()[1]};
                      }},
                     {"the matrix's sizes are multiples of 8",
                      [=](M m) { return m[b].shape()[0] % 8 == 0 && m[b].shape()[1] % 8 == 0; }},
                     {"the device takes the product",
                      [=, &device](M m) { return device.takes(m.call(product)); }}},
      .replacement =
          [=](M m) {
            m.NameAfter(product);
            return Cast(Op(kFusedMatMul, {m[a], m[b], m[wide_bias]}, m.call(product).attributes),
                        m[a].dtype());
          },
      .may_share = true};
}

// Eager's convolutions round their result before they add the bias, so ours may write halves too.
Rule RoundingBeforeBias() {
  const Pattern x = AnyHalf(), bias;
  const auto of_halves = [&](const char* op) {
    return Apply(op, Apply("Cast", x), Apply("Cast", AnyHalf()));
  };
  const Pattern conv = Either(of_halves("Conv"), of_halves("ortt::ConvGradInput"));
  const Pattern rounded = Apply("Cast", conv + bias);
  return {.pattern = rounded,
          .conditions = {HasType(conv, DType::kFloat32, "the convolution is float32"),
                         {"the sum has the input's type",
                          [=](M m) { return m[rounded].dtype() == m[x].dtype(); }}},
          .replacement =
              [=](M m) {
                const DType half = m[x].dtype();
                return Cast(Cast(Cast(m[conv], half), DType::kFloat32) + m[bias], half);
              },
          .may_share = true};
}

}  // namespace

Rules HalfResultRules(const PassContext& context) {
  if (!context.device->is_gpu) return {};
  return {BiasBeforeRounding(*context.device), RoundingBeforeBias()};
}

// Labels are known long before the logits. A check of its own can run first, so that the host's
// wait for it does not drain the device's queue.
Rules LabelCheckRules(const PassContext& context) {
  if (!context.device->is_gpu) return {};
  const Pattern logits, labels, loss = Apply("ortt::CrossEntropy", logits, labels);
  return {{.pattern = loss, .replacement = [=](M m) {
             const Attributes attributes = m.call(loss).attributes;
             Op("internal::CheckLabels", {m[labels]},
                attributes.With("classes", m[logits].shape()[1]));
             return Ops(2, "ortt::CrossEntropy", {m[logits], m[labels]},
                        attributes.With("is_checked", 1))[0];
           }}};
}

}  // namespace ortt
