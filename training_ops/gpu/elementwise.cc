// Generates the one kernel of a fused element-wise node, which passes/fuse_chains.h describes.
//
// Each team of lanes has one result, and passes over its terms once for each round of totals that
// depend on earlier ones. Every pass computes its values again from the inputs, which are by then
// in cache. A node with no totals is the case of one lane, and one term, for each result.
#include <map>
#include <set>

#include "training_ops/definitions/formulas.h"
#include "training_ops/gpu/chain_layout.h"
#include "training_ops/gpu/dialect.h"
#include "training_ops/gpu/kernels.h"
#include "training_ops/gpu/primitives.h"
#include "training_ops/gpu/teams.h"
#include "training_ops/gpu/totals.h"
#include "training_ops/gpu/walk.h"
#include "training_ops/passes/fuse_chains.h"
#include "training_ops/passes/fuse_elementwise.h"

namespace ortt::gpu {
namespace {

// In the generated code, `k` is the index of a result and `r` that of a term. Each is the first of
// a vector, in which `e` counts.
class ChainPrinter {
 public:
  ChainPrinter(KernelContext& context, KernelCache& cache)
      : context_(context),
        body_(*context.call().attributes.Get<Subgraph>("body")),
        producers_(body_.Producers()),
        layout_(context),
        launch_(cache, std::ranges::any_of(body_.nodes, IsTotal) ? "Sum" : "Map"),
        results_(launch_, "k", layout_.shape, layout_.result_axes, layout_.strides),
        terms_(launch_, "r", layout_.shape, layout_.term_axes, layout_.strides),
        result_width_(layout_.terms_are_adjacent ? 1 : layout_.width),
        term_width_(layout_.width / result_width_) {}

  Kernel Print() && {
    DeclareOperands();
    std::string code = Format("const I k = result * {};\n{}", result_width_, results_.code);
    std::vector<int> per_term, per_result, per_piece;
    for (int index = 0; index < std::ssize(body_.outputs); ++index) {
      const Node& writer = body_.nodes[producers_[body_.outputs[index]]];
      (writer.attributes.Has(kPieceSize)   ? per_piece
       : IsPerResult(body_.outputs[index]) ? per_result
                                           : per_term)
          .push_back(index);
    }
    if (layout_.term_axes.empty() && std::ranges::none_of(body_.nodes, IsTotal)) {
      AllowInPlace(per_result);
      code += Sweep(/*is_per_term=*/false, {}, "", per_result);
      return launch_.ForEach(results_.count / result_width_,
                             "const I result = i;\nconst bool is_real = true;\n" + code);
    }
    AllowInPlace(per_term);
    code += Joins();
    code += Passes(per_term);
    per_result.insert(per_result.end(), per_piece.begin(), per_piece.end());
    code += Format("if (is_real && member == 0) {{\n{}}}", Sweep(false, {}, "", per_result));
    const int64_t piece_size = PieceSize(layout_.shape, layout_.kept);
    const int64_t team_size = TeamSize(results_.count, std::max(piece_size, most_joined_),
                                       layout_.terms_are_adjacent, layout_.width);
    return ForTeams(launch_,
                    {results_.count / result_width_, terms_.count, piece_size, team_size,
                     layout_.terms_are_adjacent},
                    totals_.Declarations() + code);
  }

 private:
  std::string_view TypeOf(ValueId value) const { return TypeName(body_.values[value].dtype); }
  bool IsPerResult(ValueId value) const { return layout_.IsPerResult(body_.shape(value)); }
  size_t OperandOf(ValueId input) const {
    return std::ranges::find(body_.inputs, input) - body_.inputs.begin();
  }
  bool IsVector(size_t operand) const { return layout_.IsVector(operand); }

  void DeclareOperands() {
    const int inputs = static_cast<int>(body_.inputs.size());
    for (int index = 0; index < std::ssize(layout_.strides); ++index) {
      const std::string name = Format("x{}", index);
      const Operand operand = index < inputs ? Operand::Input(context_, index)
                                             : Operand::Output(context_, index - inputs);
      IsVector(index) ? launch_.Vectors(name, operand, layout_.width)
                      : launch_.Pointer(name, operand);
    }
    if (std::ranges::any_of(body_.nodes, [&](const Node& node) { return MayDivideByZero(node); })) {
      launch_.MayFail(
          context_, [](int64_t) { return Error(ErrorKind::kInvalid, "integer division by zero"); });
    }
  }

  // A lane writes its elements in the last pass, after it has read them for the last time.
  void AllowInPlace(const std::vector<int>& outputs) {
    for (const int output : outputs) {
      for (int input = 0; input < std::ssize(body_.inputs); ++input)
        context_.AllowInPlace(output, input);
    }
  }

  bool MayDivideByZero(const Node& node) const {
    if ((node.op != "Div" && node.op != "Mod") || IsFloat(body_.values[node.outputs[0]].dtype))
      return false;
    const Value divisor = context_.call()[OperandOf(node.inputs[1])];
    return !divisor || KnownScalar(divisor).value_or(0) == 0;
  }

  std::string Offset(size_t operand, bool is_per_term) const {
    return results_.offsets[operand] + (is_per_term ? " + " + terms_.offsets[operand] : "");
  }

  // Element `e` of the vector at `offset`.
  std::string Element(size_t operand, const std::string& offset) const {
    const Walk& walk = layout_.terms_are_adjacent ? terms_ : results_;
    return Format("x{}[{} + e * {}]", operand, offset, walk.steps[operand]);
  }

  // The expression for an input's element in the piece `p`.
  std::string OfPiece(ValueId input) {
    const size_t operand = OperandOf(input);
    launch_.Size(Format("piece_stride{}", operand), layout_.piece_strides[operand]);
    return Element(operand, Format("p * piece_stride{} + {}", operand, Offset(operand, false)));
  }

  std::string Joins() {
    std::vector<Totals::Pieces> joins;
    for (const Node& node : body_.nodes) {
      if (!IsJoin(node)) continue;
      const std::string name = Format("joined{}", node.outputs[0]);
      const int64_t pieces = body_.shape(node.inputs[0])[0];
      most_joined_ = std::max(most_joined_, pieces);
      launch_.Size(name + "_pieces", pieces);
      Totals::Pieces& join = joins.emplace_back(
          Totals::Pieces{name, body_.values[node.outputs[0]].dtype, OfPiece(node.inputs[0])});
      if (node.inputs.size() == 1) continue;
      join.variance = OfPiece(node.inputs[1]);
      launch_.Size(name + "_terms", node.attributes.Get<int64_t>("terms"))
          .Size(name + "_piece_size", node.attributes.Get<int64_t>("joined_size"));
    }
    const Totals::Round round = totals_.OfPieces(joins);
    auto result = round.results.begin();
    for (const Node& node : body_.nodes) {
      if (!IsJoin(node)) continue;
      for (const ValueId value : node.outputs) held_[value] = *result++;
    }
    return round.code;
  }

  // A pass for each round of totals. The last one also writes the outputs that are ready by then.
  std::string Passes(const std::vector<int>& outputs) {
    std::vector<size_t> passes_before(body_.values.size());
    std::vector<std::vector<const Node*>> rounds;
    for (const Node& node : body_.nodes) {
      size_t before = 0;
      for (const ValueId input : node.inputs) before = std::max(before, passes_before[input]);
      if (IsTotal(node) && !IsJoin(node)) {
        rounds.resize(std::max(rounds.size(), before + 1));
        rounds[before++].push_back(&node);
      }
      for (const ValueId output : node.outputs) passes_before[output] = before;
    }
    for (const int output : outputs)
      rounds.resize(std::max(rounds.size(), passes_before[body_.outputs[output]] + 1));
    std::string code;
    for (const auto& round : rounds)
      code += Pass(round, &round == &rounds.back() ? outputs : std::vector<int>());
    return code;
  }

  std::string Pass(const std::vector<const Node*>& nodes, const std::vector<int>& outputs) {
    ValueIds wanted;
    std::vector<Totals::Terms> totals;
    for (const Node* node : nodes) {
      const ValueId term = wanted.emplace_back(node->inputs[0]);
      totals.push_back({Format("total{}", node->outputs[0]), body_.values[term].dtype,
                        Format("v{}", term), node->outputs.size() == 2});
    }
    ValueIds roots = wanted;
    for (const int output : outputs) roots.push_back(body_.outputs[output]);
    const std::string hoisted = Hoist(roots);
    const Totals::Round round = totals_.OfTerms(totals, [&](const std::string& add) {
      return terms_.code + Sweep(/*is_per_term=*/true, wanted, add, outputs);
    });
    auto result = round.results.begin();
    for (const Node* node : nodes) {
      for (const ValueId value : node->outputs) held_[value] = *result++;
    }
    return hoisted + round.code;
  }

  // The values that `roots` are computed from, as far back as those that are `known`.
  std::set<ValueId> Cone(ValueIds roots, const std::function<bool(ValueId)>& is_known) const {
    std::set<ValueId> cone;
    while (!roots.empty()) {
      const ValueId value = roots.back();
      roots.pop_back();
      if (!cone.insert(value).second || producers_[value] < 0 || is_known(value)) continue;
      const ValueIds& inputs = body_.nodes[producers_[value]].inputs;
      roots.insert(roots.end(), inputs.begin(), inputs.end());
    }
    return cone;
  }

  // Computes, before a pass, what is the same for all its terms.
  std::string Hoist(const ValueIds& roots) {
    ValueIds shared;
    std::string arrays, keep;
    for (const ValueId value : Cone(roots, [&](ValueId v) { return IsPerResult(v); })) {
      if (!IsPerResult(value) || held_.contains(value)) continue;
      shared.push_back(value);
      arrays += Format("{} held{}[{}];\n", TypeOf(value), value, result_width_);
      keep += Format("held{0}[e] = v{0};\n", value);
    }
    const std::string code = Format("{}{{\n{}}}\n", arrays, Sweep(false, shared, keep, {}));
    for (const ValueId value : shared)
      held_[value] = Format("held{}[{}]", value, result_width_ > 1 ? "e" : "0");
    return code;
  }

  // For one vector: computes the `wanted` values, runs `use` on each element, and writes `outputs`.
  // A value's variable is `v` and its id. The body's ids are in the order of computation.
  std::string Sweep(bool is_per_term, ValueIds wanted, const std::string& use,
                    const std::vector<int>& outputs) {
    const int64_t width = is_per_term ? layout_.width : result_width_;
    for (const int output : outputs) wanted.push_back(body_.outputs[output]);
    std::string loads, each, stores;
    for (const ValueId value : Cone(wanted, [&](ValueId v) { return held_.contains(v); })) {
      std::string expression;
      if (held_.contains(value)) {
        expression = held_[value];
      } else if (producers_[value] >= 0) {
        const Node& node = body_.nodes[producers_[value]];
        if (MayDivideByZero(node))
          each += Format("if (is_real && v{} == 0) FAIL(0);\n", node.inputs[1]);
        expression = ExpressionOf(body_, node);
      } else if (const size_t operand = OperandOf(value); IsVector(operand)) {
        loads += Format("const x{0}_vector in{0} = VECTOR(x{0}, {1});\n", operand,
                        Offset(operand, is_per_term));
        expression = Format("in{}.at[e]", operand);
      } else {
        expression = Element(operand, Offset(operand, is_per_term));
      }
      each += Format("const {} v{} = {};\n", TypeOf(value), value, expression);
    }
    for (const int output : outputs) {
      const size_t operand = body_.inputs.size() + output;
      const ValueId value = body_.outputs[output];
      std::string offset = Offset(operand, is_per_term), condition;
      if (body_.nodes[producers_[value]].attributes.Has(kPieceSize)) {
        launch_.Size(Format("piece_stride{}", operand), layout_.piece_strides[operand]);
        offset += Format(" + piece * piece_stride{}", operand);
      } else if (!is_per_term && !layout_.term_axes.empty()) {
        condition = "if (piece == 0) ";
      }
      if (IsVector(operand)) {
        loads += Format("x{0}_vector out{0};\n", operand);
        each += Format("out{}.at[e] = v{};\n", operand, value);
        stores += Format("{0}VECTOR(x{1}, {2}) = out{1};\n", condition, operand, offset);
      } else {
        each += Format("{}{} = v{};\n", condition, Element(operand, offset), value);
      }
    }
    return Format("{}FOR_VECTOR({}) {{\n{}{}}}\n{}", loads, width, each, use, stores);
  }

  KernelContext& context_;
  const Graph& body_;
  std::vector<int> producers_;
  ChainLayout layout_;
  Launch launch_;
  Walk results_, terms_;
  int64_t result_width_, term_width_;  // At least one of them is 1.
  Totals totals_{result_width_, term_width_};
  int64_t most_joined_ = 0;
  std::map<ValueId, std::string> held_;  // The expressions of the values that outlast a pass.
};

// Over no axes, or no elements, the formula serves.
bool TakesMoments(const Call& call, const Capabilities&) {
  const Dims shape = call[0].shape();
  return IsFloat(call[0].dtype()) && Product(shape) > 0 &&
         call.builder->registry().Get(call.op).shapes(call)[0] != shape;
}

}  // namespace

bool CanChain(const Graph& graph, const Node& node, const Capabilities& capabilities) {
  const auto suits = [&](ValueId value) {
    return std::ssize(graph.shape(value)) <= kMostAxes &&
           (capabilities.has_doubles || graph.values[value].dtype != DType::kFloat64);
  };
  if (IsTotal(node)) return suits(node.inputs[0]);
  return suits(node.outputs[0]) && std::ranges::all_of(node.inputs, suits) &&
         !ExpressionOf(graph, node).empty();
}

bool FitsArguments(const Graph& body, const Capabilities& capabilities) {
  int64_t bytes = 64, most_axes = 0;
  for (const ValueIds* operands : {&body.inputs, &body.outputs}) {
    for (const ValueId value : *operands) {
      const Dims& shape = body.shape(value);
      most_axes = std::max(most_axes, std::ssize(shape));
      bytes += 16 + 8 * std::ranges::count_if(shape, [](int64_t size) { return size > 1; });
    }
  }
  bytes += 16 * most_axes + 24 * std::ranges::count_if(body.nodes, IsJoin);
  return bytes <= capabilities.argument_bytes;
}

void AddElementwiseKernels(KernelTable& table) {
  const auto print = [](KernelContext& context, KernelCache& cache) {
    return ChainPrinter(context, cache).Print();
  };
  table[kFusedElementwise] = {print};
  table["ortt::Moments"] = {nullptr, TakesMoments};  // It always ends up in a chain.
}

}  // namespace ortt::gpu
