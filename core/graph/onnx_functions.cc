#include "core/graph/onnx_functions.h"

#include <onnx/defs/attr_proto_util.h>
#include <onnx/inliner/inliner.h>

#include <algorithm>
#include <set>

#include "core/base/limits.h"
#include "onnx_schemas/schemas.h"

namespace ortt {
namespace {

using Nodes = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

std::string Qualified(const std::string& domain, const std::string& name) {
  return IsOnnxDomain(domain) ? name : domain + "::" + name;
}

// The size of a part of a model after inlining. The counts are floats, which cannot wrap around.
struct Extent {
  double nodes = 0;
  double bytes = 0;
  int64_t depth = 0;
  std::map<std::string, double> references;  // Uses of the enclosing function's attributes.

  void Add(const Extent& part, double copies, int64_t deeper_by) {
    nodes += copies * part.nodes;
    bytes += copies * part.bytes;
    depth = std::max(depth, part.depth + deeper_by);
    for (const auto& [name, count] : part.references) references[name] += copies * count;
    ORTT_CHECK(nodes <= limits::kNodes, "it has over {} nodes, with its functions inlined",
               limits::kNodes);
    ORTT_CHECK(bytes <= limits::kInlinedBytes, "it has over {} bytes, with its functions inlined",
               limits::kInlinedBytes);
    CheckDepth(depth);
  }

  static void CheckDepth(int64_t depth) {
    ORTT_CHECK(depth <= limits::kNesting,
               "its functions are recursive, or they and its bodies nest over {} deep",
               limits::kNesting);
  }
};

// ONNX's inliner follows calls without limit, so its work is measured first.
class Surveyor {
 public:
  explicit Surveyor(const onnx::ModelProto& model) {
    for (const auto& function : model.functions()) {
      const Key key = {Qualified(function.domain(), function.name()), function.overload()};
      ORTT_CHECK(functions_.emplace(key, &function).second, "the function '{}' is defined twice",
                 key.first);
    }
  }

  Extent Of(const Nodes& nodes, int64_t depth) {
    Extent::CheckDepth(depth);
    Extent total;
    for (const onnx::NodeProto& node : nodes) {
      total.Add({1, NameBytes(node)}, 1, 0);
      const auto function = functions_.find({QualifiedName(node), node.overload()});
      const Extent callee =
          function == functions_.end() ? Extent() : Of(*function->second, depth + 1);
      total.Add({callee.nodes, callee.bytes, callee.depth}, 1, 0);
      for (const onnx::AttributeProto& attribute : node.attribute()) {
        const auto uses = callee.references.find(attribute.name());
        total.Add(Of(attribute, depth), 1 + (uses == callee.references.end() ? 0 : uses->second),
                  callee.depth);
      }
    }
    return total;
  }

 private:
  using Key = std::pair<std::string, std::string>;

  static double NameBytes(const onnx::NodeProto& node) {
    size_t bytes = node.name().size() + node.op_type().size() + node.doc_string().size();
    for (const auto* names : {&node.input(), &node.output()}) {
      for (const std::string& name : *names) bytes += sizeof(std::string) + name.size();
    }
    return static_cast<double>(bytes);
  }

  Extent Of(const onnx::AttributeProto& attribute, int64_t depth) {
    Extent total{.bytes = static_cast<double>(attribute.ByteSizeLong())};
    if (!attribute.ref_attr_name().empty()) total.references[attribute.ref_attr_name()] = 1;
    if (attribute.has_g()) total.Add(Of(attribute.g().node(), depth + 1), 1, 1);
    for (const onnx::GraphProto& graph : attribute.graphs())
      total.Add(Of(graph.node(), depth + 1), 1, 1);
    return total;
  }

  const Extent& Of(const onnx::FunctionProto& function, int64_t depth) {
    if (const auto known = extents_.find(&function); known != extents_.end()) return known->second;
    Extent total;
    total.Add(Of(function.node(), depth), 1, 1);
    for (const onnx::AttributeProto& fallback : function.attribute_proto()) {
      total.Add(Of(fallback, depth), total.references[fallback.name()],
                fallback.has_g() ? total.depth : 0);
    }
    return extents_[&function] = std::move(total);
  }

  std::map<Key, const onnx::FunctionProto*> functions_;
  std::map<const onnx::FunctionProto*, Extent> extents_;
};

// Adds a marker node after each call of a function, for a custom gradient rule to attach to.
void MarkCalls(Nodes& nodes, const std::set<std::string>& functions) {
  Nodes marked;
  for (onnx::NodeProto& node : nodes) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) MarkCalls(*attribute.mutable_g()->mutable_node(), functions);
    }
    onnx::NodeProto& call = *marked.Add() = std::move(node);
    if (!functions.contains(QualifiedName(call))) continue;
    onnx::NodeProto& mark = *marked.Add();
    mark.set_domain(std::string(kDomain));
    mark.set_op_type(std::string(kFunctionResult));
    mark.set_name(call.name());
    for (std::string& output : *call.mutable_output()) {
      if (output.empty()) continue;
      mark.add_output(output);
      mark.add_input(output += "/inlined");
    }
    for (const std::string& input : call.input()) mark.add_input(input);
    for (const auto& attribute : call.attribute()) {
      if (!attribute.has_g()) *mark.add_attribute() = attribute;
    }
    *mark.add_attribute() = onnx::MakeAttribute("function", QualifiedName(call));
  }
  nodes.Swap(&marked);
}

}  // namespace

std::string QualifiedName(const onnx::NodeProto& node) {
  return Qualified(node.domain(), node.op_type());
}

void InlineFunctions(onnx::ModelProto& model) {
  Surveyor(model).Of(model.graph().node(), 0);
  if (model.functions().empty()) return;
  std::set<std::string> names;
  for (const auto& function : model.functions())
    names.insert(Qualified(function.domain(), function.name()));
  MarkCalls(*model.mutable_graph()->mutable_node(), names);
  for (auto& function : *model.mutable_functions()) MarkCalls(*function.mutable_node(), names);
  try {
    onnx::inliner::InlineLocalFunctions(model);
  } catch (const std::exception& error) {
    Fail("its functions cannot be inlined: {}", error.what());
  }
}

}  // namespace ortt
