#include "training_ops/cpu/zero_results.h"

#include "training_ops/definitions/formulas.h"

namespace ortt::cpu {
namespace {

// Where the operator gives zero, from where its operands are zero. A sum counts as zero where its
// terms are.
Region ZerosOf(std::string_view op, const Region& a, const Region& b, const Region& c) {
  if (op == "Neg" || op == "Cast" || op == "Div" || op == "ortt::SumToShape") return a;
  if (op == "Mul") return a | b;
  if (op == "Add" || op == "Sub") return a & b;
  if (op == "Where") return b & c;
  if (op == "internal::MulAdd") return (a | b) & c;
  if (op == "internal::MulMul") return a | b | c;
  if (op == "internal::SubMul" || op == "internal::AddMul") return (a & b) | c;
  if (op == "internal::AddAdd") return a & b & c;
  if (op == "internal::KeepIfLess" || op == "internal::DropIfLessOrEqual") return c;
  return {};
}

}  // namespace

ZeroResults::ZeroResults(const KernelContext& context)
    : body_(context.call().attributes.Get<Subgraph>("body")) {
  for (const Value input : context.call().inputs)
    is_constant_zero_.push_back(KnownScalar(input) == 0);
}

Region ZeroResults::Find(const KernelArgs& args, const Items& elements) const {
  std::vector<Region> zeros;
  Region anywhere;
  for (int input = 0; input < std::ssize(body_->inputs); ++input) {
    Region found = elements.ZeroIn(args, input);
    if (found.empty()) continue;
    anywhere = anywhere | found;
    zeros.resize(body_->values.size());
    zeros[body_->inputs[input]] = std::move(found);
  }
  if (anywhere.empty()) return {};
  for (size_t input = 0; input < body_->inputs.size(); ++input) {
    if (is_constant_zero_[input]) zeros[body_->inputs[input]] = anywhere;
  }
  for (const Node& node : body_->nodes) {
    const auto of = [&](size_t index) -> const Region& {
      return zeros[node.inputs[std::min(index, node.inputs.size() - 1)]];
    };
    zeros[node.outputs[0]] = ZerosOf(node.op, of(0), of(1), of(2));
  }
  for (const ValueId output : body_->outputs) anywhere = anywhere & zeros[output];
  return anywhere;
}

}  // namespace ortt::cpu
