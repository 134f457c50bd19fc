#include "training_ops/definitions/composite.h"

#include "core/autodiff/vjp.h"
#include "core/base/limits.h"
#include "training_ops/definitions/definitions.h"

namespace ortt {
namespace {

// The inputs of ortt::Vjp are the gradient, four slots that repeat the forward call's size inputs
// so that planning reads their contents, and from this index on the forward call's inputs.
constexpr int kFirstForwardInput = 5;
// Marks the forward call's attributes. ONNX's checker accepts any attribute with this prefix.
constexpr std::string_view kForwardPrefix = "__";

// The forward call that a call of ortt::Vjp differentiates.
Call Differentiated(const Call& vjp) {
  const int64_t outputs = vjp.attributes.Get<int64_t>("outputs");
  ORTT_CHECK(outputs > 0 && outputs <= 1024, "an operator cannot have {} outputs", outputs);
  Call forward{vjp.builder, vjp.attributes.Get<std::string>("op")};
  forward.output_count = static_cast<int>(outputs);
  for (size_t i = kFirstForwardInput; i < vjp.inputs.size(); ++i) forward.inputs.push_back(vjp[i]);
  for (const auto& [name, value] : vjp.attributes.entries()) {
    if (!name.starts_with(kForwardPrefix)) continue;
    ORTT_CHECK(name.find_first_not_of('_') <= limits::kNesting * kForwardPrefix.size(),
               "its derivatives nest over {} deep", limits::kNesting);
    forward.attributes.Set(name.substr(kForwardPrefix.size()), value);
  }
  return forward;
}

Values PortableVjp(const Call& c) {
  const Call forward = Differentiated(c);
  const auto& rule = c.builder->registry().Get(forward.op).portable_gradient;
  Values gradients;
  for (const int64_t input : c.attributes.Get<Dims>("wrt")) {
    gradients.push_back(rule ? rule(forward, c[0], input) : Value());
    if (!gradients.back()) return {};
  }
  return gradients;
}

Values LowerVjp(const Call& c) {
  const Call forward = Differentiated(c);
  const OpDef& def = c.builder->registry().Get(forward.op);
  ORTT_CHECK(def.lower, "{} has no decomposition to differentiate", forward.op);
  if (def.shapes) def.shapes(forward);
  return VectorJacobianProduct(forward, def.lower, c.attributes.Get<int64_t>("output"), c[0],
                               c.attributes.Get<Dims>("wrt"));
}

Values ThroughLinearLowering(const Backward& g) {
  const OpDef& def = g.builder->registry().Get(g.op);
  Backward at_zero = g;
  for (int index = 0; index < std::ssize(g.inputs); ++index) {
    if (!g[index] || !IsFloat(g[index].dtype()) || def.IsSizeInput(index)) continue;
    at_zero.inputs[index] = Zeros(g[index], g[index]);
  }
  return ThroughLowering(at_zero);
}

}  // namespace

Values ThroughLowering(const Backward& g) {
  const OpDef& def = g.builder->registry().Get(g.op);
  Values inputs = {Value()};
  for (const int index : def.size_inputs) inputs.push_back(g[index]);
  ORTT_CHECK(inputs.size() <= kFirstForwardInput, "it has too many size inputs");
  inputs.resize(kFirstForwardInput);
  inputs.insert(inputs.end(), g.inputs.begin(), g.inputs.end());

  Dims wrt;
  for (int index = 0; index < std::ssize(g.needs); ++index) {
    if (!g.needs[index]) continue;
    if (def.IsSizeInput(index)) {
      Fail<ErrorKind::kUnsupported>("input {} decides a shape, so it cannot be trained", index);
    }
    wrt.push_back(index);
  }
  Attributes attributes = {{"op", g.op}, {"outputs", g.output_count}, {"wrt", wrt}};
  for (const auto& [name, value] : g.attributes.entries()) {
    attributes.Set(std::string(kForwardPrefix) + name, value);
  }

  // A node for each output, since any one's gradient may be absent at run time.
  std::vector<Values> terms(g.inputs.size());
  for (int output = 0; output < g.output_count; ++output) {
    if (inputs[0] = g.gradients[output]; !inputs[0]) continue;
    const Values parts =
        Ops(static_cast<int>(wrt.size()), "ortt::Vjp", inputs, attributes.With("output", output));
    for (size_t i = 0; i < wrt.size(); ++i) terms[wrt[i]].push_back(parts[i]);
  }
  Values gradients;
  for (const Values& parts : terms) gradients.push_back(Accumulate(parts));
  return gradients;
}

// Running the operator on the elements' positions shows which element each result copies.
Value GradientOfCopies(Call call, Value dy, int64_t input) {
  if (input != 0) return {};
  const Value x = call[0];
  call.inputs[0] = Cast(Numbered(ShapeOf(x)), DType::kInt32);
  return Written(Zeros(x, x), call.builder->Emit(call)[0], dy, /*adds=*/true);
}

OpDef Expansion(std::string name, Decomposition formula) {
  return {.name = std::move(name), .expand = [formula = std::move(formula)](const Call& c) {
            Call wide = c;
            for (Value& input : wide.inputs) input = Widened(input);
            Values results = formula(wide);
            if (c[0] && IsHalf(c[0].dtype())) results[0] = Cast(results[0], c[0].dtype());
            return results;
          }};
}

OpDef Composite(std::string name, Decomposition formula, std::vector<int> size_inputs) {
  return {.name = std::move(name),
          .size_inputs = std::move(size_inputs),
          .lower = std::move(formula),
          .gradient = ThroughLowering};
}

OpDef LinearComposite(std::string name, Decomposition formula, std::vector<int> size_inputs) {
  OpDef def = Composite(std::move(name), std::move(formula), std::move(size_inputs));
  def.gradient = ThroughLinearLowering;
  return def;
}

void DefineComposites(Registry& registry) {
  OpDef vjp = Composite("ortt::Vjp", LowerVjp, {1, 2, 3, 4});
  vjp.portable = PortableVjp;
  vjp.type = [](const Call& c, int output) {
    const Dims& wrt = c.attributes.Get<Dims>("wrt");
    ORTT_CHECK(output < std::ssize(wrt), "it has more outputs than `wrt` has entries");
    return Differentiated(c)[wrt[output]].dtype();
  };
  // An input that gets no gradient from the forward call gets none from its Vjp either.
  vjp.passes = [](const Call& c, int input, int) {
    if (input < kFirstForwardInput) return input == 0;
    const Call forward = Differentiated(c);
    const auto& passes = c.builder->registry().Get(forward.op).passes;
    return !passes || passes(forward, input - kFirstForwardInput,
                             static_cast<int>(c.attributes.Get<int64_t>("output")));
  };
  registry.Add(std::move(vjp));
}

}  // namespace ortt
