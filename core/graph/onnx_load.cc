#include <onnx/checker.h>
#include <onnx/defs/schema.h>

#include <algorithm>
#include <cstring>

#include "core/graph/onnx_io.h"
#include "onnx_schemas/schemas.h"

namespace ortt {
namespace {

bool IsOnnxDomain(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

template <typename T>
const auto& TypedField(const onnx::TensorProto& proto) {
  if constexpr (std::is_same_v<T, float>) {
    return proto.float_data();
  } else if constexpr (std::is_same_v<T, double>) {
    return proto.double_data();
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return proto.int64_data();
  } else if constexpr (std::is_same_v<T, uint32_t> || std::is_same_v<T, uint64_t>) {
    return proto.uint64_data();
  } else {
    return proto.int32_data();
  }
}

Tensor LoadTensor(const onnx::TensorProto& proto) {
  if (proto.data_location() == onnx::TensorProto::EXTERNAL) {
    Fail<ErrorKind::kUnsupported>("the tensor '{}' has external data", proto.name());
  }
  const DType dtype = DTypeFromOnnx(proto.data_type());
  const Dims shape(proto.dims().begin(), proto.dims().end());
  return Visit(dtype, [&]<typename T>(T) {
    const auto& field = TypedField<T>(proto);
    const std::string& raw = proto.raw_data();
    const int64_t bytes = proto.has_raw_data() ? raw.size() : field.size() * sizeof(T);
    ORTT_CHECK(bytes == Product(shape) * SizeOf(dtype), "the tensor '{}' is {}, but holds {} bytes",
               proto.name(), ToString(dtype, shape), bytes);
    Tensor tensor = Tensor::Empty(dtype, shape);
    if (!proto.has_raw_data()) {
      std::copy(field.begin(), field.end(), tensor.data<T>());
    } else if constexpr (std::is_same_v<T, bool>) {
      std::copy(raw.begin(), raw.end(), tensor.data<T>());  // Any byte but 0 becomes true.
    } else {
      std::memcpy(tensor.data(), raw.data(), bytes);
    }
    return tensor;
  });
}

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

class Loader {
 public:
  Model Load(const onnx::ModelProto& proto) && {
    for (const auto& import : proto.opset_import()) {
      if (IsOnnxDomain(import.domain())) model_.opset = static_cast<int>(import.version());
    }
    const int newest = onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
    if (model_.opset > newest) {
      Fail<ErrorKind::kUnsupported>("opset {} is newer than {}, the newest known", model_.opset,
                                    newest);
    }
    for (const auto& tensor : proto.graph().initializer()) {
      Define({.name = tensor.name(), .constant = LoadTensor(tensor)});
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
    node.op = (IsOnnxDomain(proto.domain()) ? "" : proto.domain() + "::") + proto.op_type();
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

Model LoadOnnx(std::string_view bytes) {
  onnx::ModelProto proto;
  ORTT_CHECK(proto.ParseFromString(bytes) && proto.has_graph(), "this is not an ONNX model");
  return Loader().Load(proto);
}

}  // namespace ortt
