#include "core/runtime/specializer.h"

#include <algorithm>

#include "core/tensor/dense.h"

namespace ortt {
namespace {

// Larger constants are computed on each run, so that cached plans stay small.
constexpr int64_t kMostElementsToFold = 16384;

}  // namespace

Value Specializer::Constant(Tensor tensor) {
  if (tensor.count() > kMostElementsToCompare) return Builder::Constant(std::move(tensor));
  Value& value = constants_[{tensor.dtype(), tensor.shape(), tensor.ToBytes()}];
  if (!value) value = Builder::Constant(std::move(tensor));
  return value;
}

Values Specializer::Emit(const Call& call) {
  const OpDef& def = registry().Get(call.op);
  if (def.expand) {
    if (Values expanded = def.expand(call); !expanded.empty()) return expanded;
  }
  if (NeedsWidening(def, call)) return InFloat32(def, call);
  const std::vector<Dims> shapes = def.shapes ? def.shapes(call) : std::vector<Dims>();
  if (def.simplify) {
    if (Values simpler = def.simplify(call); !simpler.empty()) return simpler;
  }
  int64_t elements = 0;
  for (const Dims& shape : shapes) elements += Product(shape);
  if (elements == 0 && !shapes.empty()) return Empties(def, call, shapes);
  if (def.view) {
    if (const Value folded = FoldView(def, call, shapes[0])) return {folded};
  } else if (!DeviceFor(def).Takes(call)) {
    if (def.lower) return def.lower(call);
    if (!target_.cpu->Takes(call)) {
      Fail<ErrorKind::kUnsupported>("there is no {} kernel for these inputs", call.op);
    }
  }

  auto& earlier = emitted_[{call.op, IdsOf(call.inputs)}];
  for (const auto& [attributes, outputs] : earlier) {
    if (attributes == call.attributes) return outputs;
  }
  Values outputs = Append(call, shapes);
  const auto is_cheap = [&](int64_t count) { return must_fold_ || count <= kMostElementsToFold; };
  const bool is_foldable = std::ranges::all_of(call.inputs, [&](Value input) {
    return !input || (input.constant() && is_cheap(input.constant()->count()));
  });
  if (is_foldable && !def.has_effects && is_cheap(elements) &&
      (def.view || target_.cpu->Takes(call))) {
    FoldLastNode();
  }
  earlier.emplace_back(call.attributes, outputs);
  return outputs;
}

// Sizes are worked out on the CPU. A device sees element-wise nodes only once they are fused.
const Device& Specializer::DeviceFor(const OpDef& def) const {
  return must_fold_ || def.elementwise || def.prefers_cpu ? *target_.cpu : *target_.device;
}

bool Specializer::NeedsWidening(const OpDef& def, const Call& call) const {
  const bool has_half =
      std::ranges::any_of(call.inputs, [](Value input) { return input && IsHalf(input.dtype()); });
  return has_half && !def.keeps_halves && !def.rearranges && !def.reads_shape_only &&
         !target_.cpu->Takes(call);
}

Values Specializer::InFloat32(const OpDef& def, const Call& call) {
  const auto cast = registry().glue().cast;
  Call wide = call;
  for (Value& input : wide.inputs) {
    if (input && IsHalf(input.dtype())) input = cast(input, DType::kFloat32);
  }
  Values outputs = Emit(wide);
  for (int i = 0; i < std::ssize(outputs); ++i)
    outputs[i] = cast(outputs[i], def.OutputType(call, i));
  return outputs;
}

Values Specializer::Append(Call call, const std::vector<Dims>& shapes) {
  call.output_count = static_cast<int>(shapes.size());
  Values outputs = Builder::Emit(call);
  for (size_t i = 0; i < shapes.size(); ++i) graph().values[outputs[i].id()].shape = shapes[i];
  return outputs;
}

Values Specializer::Empties(const OpDef& def, const Call& call, const std::vector<Dims>& shapes) {
  Values outputs;
  for (int i = 0; i < std::ssize(shapes); ++i) {
    outputs.push_back(Constant(Tensor::Empty(def.OutputType(call, i), shapes[i])));
  }
  return outputs;
}

// The result of a view that changes nothing, or that views a constant.
Value Specializer::FoldView(const OpDef& def, const Call& call, const Dims& shape) {
  const Layout plain = Layout::RowMajor(call[0].dtype(), call[0].shape());
  if (shape == plain.shape && def.view(call, plain, shape).value().layout.IsRowMajor()) {
    return call[0];
  }
  const Tensor* constant = call[0].constant();
  const auto view = constant ? def.view(call, constant->layout(), shape) : std::nullopt;
  return view ? Constant(constant->Viewed(*view)) : Value();
}

void Specializer::FoldLastNode() {
  Node node = std::move(graph().nodes.back());
  node.name = "folded";  // The caller prefixes any error with the original node's name.
  graph().nodes.pop_back();
  GraphExtractor extractor(graph());
  extractor.AddNode(node);
  ValueIds no_inputs;
  Graph alone = extractor.Finish(no_inputs, node.outputs);
  target_.cpu->Optimize(alone, registry());
  const std::vector ownership(node.outputs.size(), Ownership::kOwned);
  const Tensors results =
      MakePlan(std::move(alone), {}, ownership, target_.OnCpu()).Run({}, HeapAllocator(), nullptr);
  for (size_t i = 0; i < results.size(); ++i) graph().values[node.outputs[i]].constant = results[i];
}

}  // namespace ortt
