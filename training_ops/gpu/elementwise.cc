// Generates the kernels for a fused element-wise node. One kernel is enough unless the node has
// sums of several shapes, which each get their own.
#include <map>

#include "training_ops/common/layouts.h"
#include "training_ops/definitions/formulas.h"
#include "training_ops/gpu/dialect.h"
#include "training_ops/gpu/kernels.h"
#include "training_ops/gpu/primitives.h"
#include "training_ops/gpu/reduction.h"
#include "training_ops/gpu/walk.h"
#include "training_ops/passes/fuse_elementwise.h"

namespace ortt::gpu {
namespace {

const Graph& BodyOf(const Call& call) { return *call.attributes.Get<Subgraph>("body"); }
bool IsSum(const Node& node) { return node.op == "ortt::SumToShape"; }
std::string Variable(ValueId value) { return Format("v{}", value); }

std::string ExpressionOf(const Graph& body, const Node& node) {
  std::vector<std::string> inputs;
  for (const ValueId value : node.inputs) inputs.push_back(Variable(value));
  return Expression(node.op, node.attributes, body.values[node.inputs.back()].dtype,
                    body.values[node.outputs[0]].dtype, inputs);
}

bool TakesChain(const Call& call, const Capabilities& capabilities) {
  const Graph& body = BodyOf(call);
  for (const ValueInfo& value : body.values) {
    if (value.dtype == DType::kFloat64 && !capabilities.has_doubles) return false;
  }
  for (const Node& node : body.nodes) {
    if (!IsSum(node) && ExpressionOf(body, node).empty()) return false;
  }
  return FitsArguments(body, capabilities);
}

class Printer {
 public:
  Printer(KernelContext& context, KernelCache& cache)
      : context_(context),
        cache_(cache),
        body_(BodyOf(context.call())),
        layout_(context),
        producers_(body_.Producers()) {}

  Kernel Print() const {
    std::vector<int> plain;
    std::map<Dims, std::vector<int>> sums;  // Keyed by the axes that are not summed.
    for (int index = 0; index < std::ssize(body_.outputs); ++index) {
      (IsSum(Writer(index)) ? sums[KeptAxes(index)] : plain).push_back(index);
    }
    // Writing in place is safe, because a thread reads all its inputs before it writes, and only
    // the last launch writes the element-wise outputs.
    for (const int output : plain) {
      for (int input = 0; input < std::ssize(body_.inputs); ++input)
        context_.AllowInPlace(output, input);
    }
    if (sums.empty()) return Map(plain);
    std::vector<Kernel> kernels;
    for (const auto& [kept, outputs] : sums) {
      const bool is_last = kernels.size() + 1 == sums.size();
      kernels.push_back(Sum(kept, outputs, is_last ? plain : std::vector<int>()));
    }
    return InSequence(std::move(kernels));
  }

 private:
  const Node& Writer(int output) const { return body_.nodes[producers_[body_.outputs[output]]]; }

  Dims KeptAxes(int output) const {
    Dims axes = layout_.order;
    std::erase_if(axes, [&](int64_t axis) {
      return layout_.shape[axis] == 1 || layout_.strides[body_.inputs.size() + output][axis] == 0;
    });
    return axes;
  }

  // The inputs' strides, and then those of the outputs that are written element by element.
  std::vector<Dims> Strides(const std::vector<int>& plain) const {
    std::vector<Dims> strides(layout_.strides.begin(),
                              layout_.strides.begin() + std::ssize(body_.inputs));
    for (const int output : plain) strides.push_back(layout_.strides[body_.inputs.size() + output]);
    return strides;
  }

  Kernel Map(const std::vector<int>& plain) const {
    Launch launch(cache_, "Map");
    const Walk walk(launch, "i", layout_.shape, layout_.order, Strides(plain));
    return launch.ForEach(walk.count, walk.code + Element(launch, plain, walk.offsets));
  }

  Kernel Sum(const Dims& kept, const std::vector<int>& outputs,
             const std::vector<int>& plain) const {
    Dims summed = layout_.order;
    std::erase_if(summed, [&](int64_t axis) {
      return layout_.shape[axis] == 1 || std::ranges::count(kept, axis) > 0;
    });
    Launch launch(cache_, "Sum");
    const Walk results(launch, "k", layout_.shape, kept, Strides(plain));
    const Walk terms(launch, "r", layout_.shape, summed, Strides(plain));
    std::vector<std::string> offsets;
    for (size_t n = 0; n < results.offsets.size(); ++n)
      offsets.push_back(results.offsets[n] + " + " + terms.offsets[n]);
    const Dims places = InversePermutation(layout_.order);
    const bool are_adjacent =
        kept.empty() || (!summed.empty() && places[summed.back()] > places[kept.back()]);
    Reduction reduction = {results.count, terms.count, are_adjacent, results.code,
                           terms.code + Element(launch, plain, offsets)};
    for (const int output : outputs) {
      reduction.totals.push_back(
          {"Add", Variable(Writer(output).inputs[0]), Operand::Output(context_, output)});
    }
    return Reduce(context_, launch, reduction);
  }

  // The whole body for one element. The compiler drops what this launch does not need.
  std::string Element(Launch& launch, const std::vector<int>& plain,
                      const std::vector<std::string>& offsets) const {
    std::string code;
    const auto define = [&](ValueId value, const std::string& expression) {
      code += Format("const {} {} = {};\n", TypeName(body_.values[value].dtype), Variable(value),
                     expression);
    };
    auto offset = offsets.begin();
    for (int index = 0; index < std::ssize(body_.inputs); ++index) {
      launch.Pointer(Format("x{}", index), Operand::Input(context_, index));
      define(body_.inputs[index], Format("x{}[{}]", index, *offset++));
    }
    bool may_fail = false;
    for (const Node& node : body_.nodes) {
      if (IsSum(node)) continue;
      if (MayDivideByZero(node)) {
        code += Format("if ({} == 0) FAIL(0);\n", Variable(node.inputs[1]));
        may_fail = true;
      }
      define(node.outputs[0], ExpressionOf(body_, node));
    }
    if (may_fail)
      launch.MayFail(
          context_, [](int64_t) { return Error(ErrorKind::kInvalid, "integer division by zero"); });
    for (const int index : plain) {
      launch.Pointer(Format("y{}", index), Operand::Output(context_, index));
      code += Format("y{}[{}] = {};\n", index, *offset++, Variable(body_.outputs[index]));
    }
    return code;
  }

  bool MayDivideByZero(const Node& node) const {
    if ((node.op != "Div" && node.op != "Mod") || IsFloat(body_.values[node.outputs[0]].dtype))
      return false;
    const Value divisor =
        context_.call()[std::ranges::find(body_.inputs, node.inputs[1]) - body_.inputs.begin()];
    return !divisor || KnownScalar(divisor).value_or(0) == 0;
  }

  KernelContext& context_;
  KernelCache& cache_;
  const Graph& body_;
  FusedLayout layout_;
  std::vector<int> producers_;
};

}  // namespace

bool FitsArguments(const Graph& body, const Capabilities& capabilities) {
  int64_t bytes = 96 + 8 * kMostAxes;
  for (const ValueIds* operands : {&body.inputs, &body.outputs}) {
    for (const ValueId value : *operands) {
      bytes +=
          16 + 8 * std::ranges::count_if(body.shape(value), [](int64_t size) { return size > 1; });
    }
  }
  return bytes <= capabilities.argument_bytes;
}

void AddElementwiseKernels(KernelTable& table) {
  const auto print = [](KernelContext& context, KernelCache& cache) {
    return Printer(context, cache).Print();
  };
  table[kFusedElementwise] = {print, TakesChain, /*takes_halves=*/true};
}

}  // namespace ortt::gpu
