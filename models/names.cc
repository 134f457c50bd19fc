#include "models/names.h"

namespace ortt {

Names KeysOf(const NamedTensors& tensors) {
  Names names;
  for (const auto& [name, tensor] : tensors) names.push_back(name);
  return names;
}

NamedTensors ByName(const Names& names, std::span<const Tensor> tensors) {
  NamedTensors named;
  for (size_t index = 0; index < names.size(); ++index) {
    if (tensors[index]) named[names[index]] = tensors[index];
  }
  return named;
}

Names NamesOf(const Graph& graph, std::span<const ValueId> values) {
  Names names;
  for (const ValueId value : values) names.push_back(graph.values[value].name);
  return names;
}

int FindPosition(const Graph& graph, std::span<const ValueId> among, const std::string& name,
                 std::string_view kind) {
  for (int position = 0; position < std::ssize(among); ++position) {
    if (graph.values[among[position]].name == name) return position;
  }
  Fail("the model has no {} named '{}'. It has {}", kind, name, Listed(NamesOf(graph, among)));
}

std::vector<int> FindPositions(const Graph& graph, std::span<const ValueId> among,
                               const Names& names, std::string_view kind) {
  std::unordered_map<std::string_view, int> known;
  for (int position = 0; position < std::ssize(among); ++position)
    known.emplace(graph.values[among[position]].name, position);
  std::vector<int> positions;
  for (const std::string& name : names)
    positions.push_back(known.contains(name) ? known[name]
                                             : FindPosition(graph, among, name, kind));
  return positions;
}

ValueId FindValue(const Graph& graph, std::span<const ValueId> among, const std::string& name,
                  std::string_view kind) {
  return among[FindPosition(graph, among, name, kind)];
}

ValueIds FindValues(const Graph& graph, std::span<const ValueId> among, const Names& names,
                    std::string_view kind) {
  ValueIds values;
  for (const int position : FindPositions(graph, among, names, kind))
    values.push_back(among[position]);
  return values;
}

std::string ToString(const std::vector<DeclaredSize>& shape) {
  std::string text;
  for (const DeclaredSize& size : shape) {
    const std::string part = std::visit([](const auto& held) { return Format("{}", held); }, size);
    text += (text.empty() ? "" : ", ") + (part.empty() ? "?" : part);
  }
  return "[" + text + "]";
}

std::string Listed(const Names& names, size_t most) {
  std::string text;
  for (const std::string& name : std::span(names).first(std::min(names.size(), most))) {
    text += Format("{}'{}'", text.empty() ? "" : ", ", name);
  }
  if (names.size() > most) text += Format(" and {} more", names.size() - most);
  return names.empty() ? "none" : text;
}

}  // namespace ortt
