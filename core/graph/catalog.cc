#include "core/graph/catalog.h"

#include <onnx/defs/schema.h>

#include <algorithm>

namespace ortt {
namespace {

std::string TypeName(int attribute_type) {
  std::string name = onnx::AttributeProto::AttributeType_Name(attribute_type);
  for (char& c : name) c = static_cast<char>(std::tolower(c));
  return name;
}

std::vector<CatalogEntry::Port> Ports(const std::vector<onnx::OpSchema::FormalParameter>& formals) {
  std::vector<CatalogEntry::Port> ports;
  for (const auto& formal : formals) {
    ports.push_back({formal.GetName(), formal.GetTypeStr(), formal.GetDescription()});
    if (formal.GetOption() == onnx::OpSchema::Optional) ports.back().arity = Arity::kOptional;
    if (formal.GetOption() == onnx::OpSchema::Variadic) ports.back().arity = Arity::kVariadic;
  }
  return ports;
}

CatalogEntry Describe(const onnx::OpSchema& schema, std::vector<int> versions) {
  CatalogEntry entry{schema.Name(),          schema.doc() ? schema.doc() : "",
                     std::move(versions),    schema.Deprecated(),
                     Ports(schema.inputs()), Ports(schema.outputs())};
  for (const auto& [name, attribute] : schema.attributes()) {
    entry.attributes.push_back(
        {name, TypeName(attribute.type), attribute.description, attribute.required});
  }
  std::ranges::sort(entry.attributes, {}, &CatalogEntry::Setting::name);
  for (const auto& constraint : schema.typeConstraintParams()) {
    entry.types[constraint.type_param_str] = constraint.allowed_type_strs;
  }
  return entry;
}

CatalogEntry Describe(const Schema& schema) {
  CatalogEntry entry{
      std::string(kDomain).append("::").append(schema.name), std::string(schema.doc), {1}};
  const auto add = [&](const std::vector<Parameter>& parameters,
                       std::vector<CatalogEntry::Port>& ports) {
    for (const auto& [name, doc, arity, type] : parameters) {
      const bool is_variable = type == "T" || type == "any";
      const std::string text(type);
      ports.push_back({std::string(name), is_variable ? text : "tensor(" + text + ")",
                       std::string(doc), arity});
      if (is_variable) entry.types[text] = onnx::OpSchema::all_tensor_types_ir4();
    }
  };
  add(schema.inputs, entry.inputs);
  add(schema.outputs, entry.outputs);
  for (auto& [variable, types] : entry.types) {
    std::erase_if(types, [](const std::string& t) {
      return t.find("complex") != t.npos || t == "tensor(string)";
    });
  }
  for (const auto& [name, type, doc, required] : schema.attributes) {
    entry.attributes.push_back(
        {std::string(name), TypeName(static_cast<int>(type)), std::string(doc), required});
  }
  return entry;
}

}  // namespace

std::vector<CatalogEntry> Catalog() {
  std::map<std::string, std::vector<int>> versions;
  for (const onnx::OpSchema& schema : onnx::OpSchemaRegistry::get_all_schemas_with_history()) {
    if (schema.domain().empty()) versions[schema.Name()].push_back(schema.since_version());
  }
  std::vector<CatalogEntry> entries;
  for (auto& [name, history] : versions) {
    std::ranges::sort(history);
    entries.push_back(Describe(*onnx::OpSchemaRegistry::Schema(name, history.back()), history));
  }
  for (const Schema& schema : AllSchemas()) entries.push_back(Describe(schema));
  std::sort(entries.begin() + std::ssize(versions), entries.end(),
            [](auto& a, auto& b) { return a.op < b.op; });
  return entries;
}

}  // namespace ortt
