#include <onnx/checker.h>
#include <onnx/defs/schema.h>
#include <onnx/inliner/inliner.h>

#include <algorithm>

#include "core/graph/onnx_tensors.h"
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

void CheckAgainstSchema(const onnx::NodeProto& node, int opset) {
  if (node.domain() == kDomain) {
    if (const Schema* ours = FindSchema(node.op_type())) CheckAgainstOurSchema(node, *ours);
  } else if (IsOnnxDomain(node.domain())) {
    try {
      const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(node.op_type(), opset);
      if (schema) schema->Verify(node);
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

void InlineFunctions(onnx::ModelProto& proto) {
  if (proto.functions().empty()) return;
  InlinedSize(proto).Of(proto.graph().node());
  try {
    onnx::inliner::InlineLocalFunctions(proto);
  } catch (const std::exception& error) {
    Fail("its functions cannot be inlined: {}", error.what());
  }
}

class Loader {
 public:
  // `contents` are those of the initializers, in order.
  Model Load(onnx::ModelProto& proto, const Tensors& contents) && {
    model_.skeleton = proto.SerializeAsString();
    model_.producer = proto.producer_name();
    for (const auto& entry : proto.metadata_props()) model_.metadata[entry.key()] = entry.value();
    InlineFunctions(proto);
    int opset = 0;  // Some files list the domain twice.
    for (const auto& import : proto.opset_import()) {
      if (IsOnnxDomain(import.domain()))
        opset = std::max(opset, static_cast<int>(import.version()));
    }
    if (opset > 0) model_.opset = opset;
    const int newest = onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
    if (model_.opset > newest) {
      Fail<ErrorKind::kUnsupported>("opset {} is newer than {}, the newest known", model_.opset,
                                    newest);
    }
    for (int index = 0; index < proto.graph().initializer_size(); ++index) {
      Define({.name = proto.graph().initializer(index).name(), .constant = contents.at(index)});
    }
    for (const auto& input : proto.graph().input()) LoadInput(input);
    for (const auto& node : proto.graph().node()) LoadNode(node);
    for (const auto& output : proto.graph().output()) {
      graph().outputs.push_back(Lookup(output.name()));
      LoadDeclaredShape(output, graph().values[graph().outputs.back()]);
    }
    return std::move(model_);
  }

 private:
  Graph& graph() { return model_.graph; }

  ValueId Define(ValueInfo info) {
    const auto [entry, is_new] = ids_.try_emplace(info.name);
    ORTT_CHECK(is_new, "the value '{}' is defined twice", info.name);
    return entry->second = graph().AddValue(std::move(info));
  }

  ValueId Lookup(const std::string& name) const {
    const auto entry = ids_.find(name);
    ORTT_CHECK(entry != ids_.end(), "the value '{}' is used before it is defined", name);
    return entry->second;
  }

  void LoadInput(const onnx::ValueInfoProto& proto) {
    const auto known = ids_.find(proto.name());
    if (known != ids_.end() && graph().values[known->second].constant) return;
    if (!proto.type().has_tensor_type()) {
      Fail<ErrorKind::kUnsupported>("the input '{}' is not a tensor", proto.name());
    }
    ValueInfo info{proto.name(), DTypeFromOnnx(proto.type().tensor_type().elem_type())};
    LoadDeclaredShape(proto, info);
    graph().inputs.push_back(Define(std::move(info)));
  }

  void LoadNode(const onnx::NodeProto& proto) {
    Node node;
    node.op = QualifiedName(proto);
    node.name = proto.name().empty() ? Format("{}_{}", proto.op_type(), graph().nodes.size())
                                     : proto.name();
    try {
      CheckAgainstSchema(proto, model_.opset);
      for (const auto& name : proto.input()) {
        node.inputs.push_back(name.empty() ? kNoValue : Lookup(name));
      }
      for (const auto& name : proto.output()) {
        node.outputs.push_back(name.empty() ? kNoValue : Define({.name = name}));
      }
      for (const auto& attribute : proto.attribute()) {
        node.attributes.Set(attribute.name(), LoadAttribute(attribute));
      }
    } catch (const Error& error) {
      throw error.At(Format("node '{}' ({})", node.name, node.op));
    }
    graph().nodes.push_back(std::move(node));
  }

  Model model_;
  std::unordered_map<std::string, ValueId> ids_;
};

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
  return Loader().Load(proto, contents);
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
  return Loader().Load(proto, contents);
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
