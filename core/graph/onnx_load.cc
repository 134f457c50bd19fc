#include <onnx/checker.h>
#include <onnx/defs/attr_proto_util.h>
#include <onnx/defs/schema.h>
#include <onnx/inliner/inliner.h>

#include <algorithm>
#include <set>

#include "core/graph/onnx_provenance.h"
#include "onnx_schemas/schemas.h"

namespace ortt {
namespace {

Attribute LoadAttribute(const onnx::AttributeProto& proto) {
  switch (proto.type()) {
    case onnx::AttributeProto::INT:
      return proto.i();
    case onnx::AttributeProto::FLOAT:
      return proto.f();
    case onnx::AttributeProto::STRING:
      return proto.s();
    case onnx::AttributeProto::TENSOR:
      return LoadTensor(proto.t());
    case onnx::AttributeProto::INTS:
      return Dims(proto.ints().begin(), proto.ints().end());
    case onnx::AttributeProto::FLOATS:
      return std::vector<float>(proto.floats().begin(), proto.floats().end());
    case onnx::AttributeProto::STRINGS:
      return std::vector<std::string>(proto.strings().begin(), proto.strings().end());
    default:
      return std::monostate();
  }
}

void LoadDeclaredShape(const onnx::ValueInfoProto& proto, ValueInfo& info) {
  if (!proto.type().tensor_type().has_shape()) return;
  auto& sizes = info.declared_shape.emplace();
  for (const auto& dim : proto.type().tensor_type().shape().dim()) {
    sizes.push_back(dim.has_dim_value() ? DeclaredSize(dim.dim_value()) : dim.dim_param());
  }
}

void CheckAgainstOurSchema(const onnx::NodeProto& node, const Schema& schema) {
  const auto check_count = [](std::string_view what, int count, const auto& parameters) {
    const auto required = std::count_if(parameters.begin(), parameters.end(),
                                        [](const auto& p) { return p.arity == Arity::kOne; });
    const bool variadic = !parameters.empty() && parameters.back().arity == Arity::kVariadic;
    ORTT_CHECK(count >= required && (variadic || count <= std::ssize(parameters)),
               "it cannot have {} {}", count, what);
  };
  check_count("inputs", node.input_size(), schema.inputs);
  check_count("outputs", node.output_size(), schema.outputs);
  for (const AttributeSchema& expected : schema.attributes) {
    const auto given = std::find_if(node.attribute().begin(), node.attribute().end(),
                                    [&](const auto& a) { return a.name() == expected.name; });
    const bool fits = given == node.attribute().end()
                          ? !expected.required
                          : given->type() == static_cast<int>(expected.type);
    ORTT_CHECK(fits, "the attribute '{}' is missing or has the wrong type", expected.name);
  }
}

// ONNX's library lags behind its specification. This is what it does not know of the newest opsets.
constexpr int kNewestOpset = 29;

struct Addition {
  int opset;
  std::string_view op, attribute;
};

constexpr auto kAdditions = std::to_array<Addition>({
    {25, "Attention", "left_window_size"},
    {25, "Attention", "right_window_size"},
    {28, "SpaceToDepth", "mode"},
    {29, "CausalConvWithState", "dilation"},
    {29, "HammingWindow", "alpha"},
    {29, "HammingWindow", "beta"},
    {29, "LinearAttention", "v_num_heads"},
    {29, "MeanVarianceNormalization", "epsilon"},
});

void CheckAgainstOnnxSchema(const onnx::NodeProto& node, int opset) {
  // The version of opset 18 is marked as withdrawn, but models have it.
  if (node.op_type() == "GroupNormalization") opset = std::max(opset, 21);
  const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(node.op_type(), opset);
  if (!schema) return;
  if (std::ranges::count(kAdditions, node.op_type(), &Addition::op) == 0)
    return schema->Verify(node);
  onnx::NodeProto known = node;
  known.clear_attribute();
  for (const auto& attribute : node.attribute()) {
    const bool is_new = std::ranges::any_of(kAdditions, [&](const Addition& added) {
      return added.opset <= opset && added.op == node.op_type() &&
             added.attribute == attribute.name();
    });
    if (!is_new) *known.add_attribute() = attribute;
  }
  if (opset >= 29 && node.op_type() == "LinearAttention" && node.output_size() == 3) {
    known.mutable_output()->RemoveLast();
  }
  schema->Verify(known);
}

void CheckAgainstSchema(const onnx::NodeProto& node, int opset) {
  if (node.domain() == kDomain) {
    if (const Schema* ours = FindSchema(node.op_type())) CheckAgainstOurSchema(node, *ours);
  } else if (IsOnnxDomain(node.domain())) {
    try {
      CheckAgainstOnnxSchema(node, opset);
    } catch (const onnx::checker::ValidationError& error) {
      Fail("{}", error.what());
    }
  }
}

std::string QualifiedName(const onnx::NodeProto& proto) {
  return (IsOnnxDomain(proto.domain()) ? "" : proto.domain() + "::") + proto.op_type();
}

onnx::ModelProto Parse(std::string_view bytes) {
  onnx::ModelProto proto;
  ORTT_CHECK(bytes.size() <= INT32_MAX && proto.ParseFromString(bytes) && proto.has_graph(),
             "this is not an ONNX model, or it is truncated");
  // The list comes late in a file, so a cut between two fields can lose it and still parse.
  ORTT_CHECK(proto.opset_import_size() > 0, "the model names no opset, so it may be truncated");
  return proto;
}

// Brings into the message the external data of all tensors but the main graph's initializers.
void EmbedTensors(google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes,
                  const std::optional<Path>& folder) {
  const auto embed = [&](onnx::TensorProto& proto) {
    if (proto.data_location() != onnx::TensorProto::EXTERNAL) return;
    const Tensor tensor = LoadTensor(proto, folder);
    ClearContents(proto);
    SaveTensor(tensor, proto);
  };
  for (onnx::NodeProto& node : nodes) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) embed(*attribute.mutable_t());
      if (!attribute.has_g()) continue;
      for (auto& initializer : *attribute.mutable_g()->mutable_initializer()) embed(initializer);
      EmbedTensors(*attribute.mutable_g()->mutable_node(), folder);
    }
  }
}

// Counts the nodes that inlining would make, since ONNX's inliner follows calls without limit.
class InlinedSize {
 public:
  explicit InlinedSize(const onnx::ModelProto& model) {
    for (const auto& function : model.functions()) {
      bodies_[{function.domain(), function.name(), function.overload()}] = &function;
    }
  }

  int64_t Of(const google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes, int depth = 0) {
    constexpr int kDeepest = 100;
    constexpr int64_t kMostNodes = 5'000'000;
    ORTT_CHECK(depth <= kDeepest, "its functions are recursive, or nest over {} deep", kDeepest);
    int64_t size = 0;
    for (const onnx::NodeProto& node : nodes) {
      const auto body = bodies_.find({node.domain(), node.op_type(), node.overload()});
      if (body != bodies_.end() && !sizes_.contains(body->second)) {
        sizes_[body->second] = Of(body->second->node(), depth + 1);
      }
      size += 1 + (body == bodies_.end() ? 0 : sizes_[body->second]);
      for (const auto& attribute : node.attribute()) {
        if (attribute.has_g()) size += Of(attribute.g().node(), depth + 1);
      }
      ORTT_CHECK(size <= kMostNodes, "its functions expand to over {} nodes", kMostNodes);
    }
    return size;
  }

 private:
  std::map<std::array<std::string, 3>, const onnx::FunctionProto*> bodies_;
  std::map<const onnx::FunctionProto*, int64_t> sizes_;
};

// Follows each call of a function with a node that a gradient rule for it can attach to.
void MarkCalls(google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes,
               const std::set<std::string>& functions) {
  google::protobuf::RepeatedPtrField<onnx::NodeProto> marked;
  for (onnx::NodeProto& node : nodes) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) MarkCalls(*attribute.mutable_g()->mutable_node(), functions);
    }
    onnx::NodeProto& call = *marked.Add() = std::move(node);
    if (!functions.contains(QualifiedName(call))) continue;
    onnx::NodeProto& mark = *marked.Add();
    mark.set_domain(std::string(kDomain));
    mark.set_op_type("FunctionResult");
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

void InlineFunctions(onnx::ModelProto& proto) {
  if (proto.functions().empty()) return;
  InlinedSize(proto).Of(proto.graph().node());
  std::set<std::string> names;
  for (const auto& function : proto.functions()) {
    names.insert((IsOnnxDomain(function.domain()) ? "" : function.domain() + "::") +
                 function.name());
  }
  MarkCalls(*proto.mutable_graph()->mutable_node(), names);
  for (auto& function : *proto.mutable_functions()) MarkCalls(*function.mutable_node(), names);
  try {
    onnx::inliner::InlineLocalFunctions(proto);
  } catch (const std::exception& error) {
    Fail("its functions cannot be inlined: {}", error.what());
  }
}

// Loads one graph. A body gains an input for each value of the graphs around it that it reads.
class Loader {
 public:
  explicit Loader(int opset, Loader* outer = nullptr) : opset_(opset), outer_(outer) {}

  // `contents` are those of the initializers, in order.
  Graph Load(const onnx::GraphProto& proto, const Tensors& contents) && {
    for (int index = 0; index < proto.initializer_size(); ++index) {
      Define({.name = proto.initializer(index).name(), .constant = contents.at(index)});
    }
    for (const auto& input : proto.input()) LoadInput(input);
    for (const auto& node : proto.node()) LoadNode(node);
    for (const auto& output : proto.output()) {
      graph_.outputs.push_back(Lookup(output.name()));
      LoadDeclaredShape(output, graph_.values[graph_.outputs.back()]);
    }
    return std::move(graph_);
  }

 private:
  ValueId Define(ValueInfo info) {
    const auto [entry, is_new] = ids_.try_emplace(info.name);
    ORTT_CHECK(is_new, "the value '{}' is defined twice", info.name);
    return entry->second = graph_.AddValue(std::move(info));
  }

  ValueId Lookup(const std::string& name) {
    if (const auto entry = ids_.find(name); entry != ids_.end()) return entry->second;
    ORTT_CHECK(outer_, "the value '{}' is used before it is defined", name);
    const ValueId source = outer_->Lookup(name);
    return outer_->captures_[source] = Define({.name = name});
  }

  void LoadInput(const onnx::ValueInfoProto& proto) {
    const auto known = ids_.find(proto.name());
    if (known != ids_.end() && graph_.values[known->second].constant) return;
    if (!proto.type().has_tensor_type() && (!outer_ || proto.has_type())) {
      Fail<ErrorKind::kUnsupported>("the input '{}' is not a tensor", proto.name());
    }
    ValueInfo info{proto.name()};
    if (!outer_) info.dtype = DTypeFromOnnx(proto.type().tensor_type().elem_type());
    LoadDeclaredShape(proto, info);
    graph_.inputs.push_back(Define(std::move(info)));
  }

  // All the bodies of a node get the same further inputs, as the node does.
  void LoadBodies(const onnx::NodeProto& proto, Node& node) {
    struct Body {
      std::string name;
      Graph graph;
      std::map<ValueId, ValueId> captures;
    };
    std::vector<Body> bodies;
    std::set<ValueId> captured;
    for (const auto& attribute : proto.attribute()) {
      if (attribute.type() != onnx::AttributeProto::GRAPH) continue;
      Tensors contents;
      for (const auto& tensor : attribute.g().initializer()) contents.push_back(LoadTensor(tensor));
      Graph body = Loader(opset_, this).Load(attribute.g(), contents);
      for (const auto& [outer, inner] : captures_) captured.insert(outer);
      bodies.push_back({attribute.name(), std::move(body), std::exchange(captures_, {})});
    }
    for (auto& [name, body, captures] : bodies) {
      for (const ValueId value : captured) {
        body.inputs.push_back(captures.contains(value) ? captures[value] : body.AddValue({}));
      }
      node.attributes.Set(name, std::make_shared<const Graph>(std::move(body)));
      node.attributes.Set(kCaptured, std::ssize(captured));
    }
    node.inputs.insert(node.inputs.end(), captured.begin(), captured.end());
  }

  void LoadNode(const onnx::NodeProto& proto) {
    Node node;
    node.op = QualifiedName(proto);
    node.name =
        proto.name().empty() ? Format("{}_{}", proto.op_type(), graph_.nodes.size()) : proto.name();
    try {
      CheckAgainstSchema(proto, opset_);
      for (const auto& name : proto.input()) {
        node.inputs.push_back(name.empty() ? kNoValue : Lookup(name));
      }
      for (const auto& attribute : proto.attribute()) {
        node.attributes.Set(attribute.name(), LoadAttribute(attribute));
      }
      LoadBodies(proto, node);
      for (const auto& name : proto.output()) {
        node.outputs.push_back(name.empty() ? kNoValue : Define({.name = name}));
      }
    } catch (const Error& error) {
      throw error.At(Format("node '{}' ({})", node.name, node.op));
    }
    graph_.nodes.push_back(std::move(node));
  }

  int opset_;
  Loader* outer_;
  Graph graph_;
  std::unordered_map<std::string, ValueId> ids_;
  std::map<ValueId, ValueId> captures_;  // From our values to those of the body being loaded.
};

Model LoadModel(onnx::ModelProto& proto, const Tensors& contents) {
  Model model{.producer = proto.producer_name(),
              .provenance = RestoreProvenance(*proto.mutable_graph()),
              .skeleton = proto.SerializeAsString()};
  for (const auto& entry : proto.metadata_props()) model.metadata[entry.key()] = entry.value();
  InlineFunctions(proto);
  int64_t opset = 0;  // Some files list the domain twice.
  for (const auto& import : proto.opset_import()) {
    if (IsOnnxDomain(import.domain())) opset = std::max(opset, import.version());
  }
  if (opset > kNewestOpset) {
    Fail<ErrorKind::kUnsupported>("opset {} is newer than {}, the newest known", opset,
                                  kNewestOpset);
  }
  if (opset > 0) model.opset = static_cast<int>(opset);
  model.graph = Loader(model.opset).Load(proto.graph(), contents);
  return model;
}

}  // namespace

Model LoadOnnx(std::string_view bytes, const std::optional<Path>& folder) {
  onnx::ModelProto proto = Parse(bytes);
  Tensors contents;
  for (auto& initializer : *proto.mutable_graph()->mutable_initializer()) {
    contents.push_back(LoadTensor(initializer, folder));
    ClearContents(initializer);
  }
  EmbedTensors(*proto.mutable_graph()->mutable_node(), folder);
  for (auto& function : *proto.mutable_functions()) EmbedTensors(*function.mutable_node(), folder);
  return LoadModel(proto, contents);
}

Model LoadOnnxFile(const Path& path) {
  return AtFile(path, [&] {
    const std::string bytes = ReadFile(path);
    return LoadOnnx(bytes, std::filesystem::absolute(path).parent_path());
  });
}

Model LoadOnnxFunction(const Model& model, const std::string& name) {
  onnx::ModelProto proto = Parse(model.skeleton);
  const auto function = std::find_if(proto.functions().begin(), proto.functions().end(),
                                     [&](const auto& defined) { return defined.name() == name; });
  ORTT_CHECK(function != proto.functions().end(), "the model has no function named '{}'", name);
  onnx::GraphProto& graph = *proto.mutable_graph();
  *graph.mutable_node() = function->node();
  graph.clear_output();
  for (const std::string& output : function->output()) graph.add_output()->set_name(output);
  proto.clear_functions();
  Tensors contents;  // The initializers are a loaded graph's first values.
  for (int index = 0; index < graph.initializer_size(); ++index) {
    contents.push_back(model.graph.values[index].constant);
  }
  return LoadModel(proto, contents);
}

std::vector<Node> LoadOnnxNodes(std::string_view bytes) {
  const onnx::ModelProto proto = Parse(bytes);
  std::vector<Node> nodes;
  for (const auto& node : proto.graph().node()) {
    nodes.push_back({.op = QualifiedName(node), .name = node.name()});
    for (const auto& attribute : node.attribute()) {
      nodes.back().attributes.Set(attribute.name(), LoadAttribute(attribute));
    }
  }
  return nodes;
}

}  // namespace ortt
