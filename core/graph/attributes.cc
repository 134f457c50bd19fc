#include "core/graph/attributes.h"

namespace ortt {

// These are out of line because the variant's copies are slow to compile.
Attributes::Attributes() = default;
Attributes::Attributes(std::initializer_list<Entry> entries) : entries_(entries) {}
Attributes::Attributes(const Attributes&) = default;
Attributes::Attributes(Attributes&&) noexcept = default;
Attributes& Attributes::operator=(const Attributes&) = default;
Attributes& Attributes::operator=(Attributes&&) noexcept = default;
Attributes::~Attributes() = default;

bool Attributes::operator==(const Attributes& other) const { return entries_ == other.entries_; }

void Attributes::Set(std::string name, Attribute value) {
  Erase(name);
  entries_.emplace_back(std::move(name), std::move(value));
}

void Attributes::Erase(std::string_view name) {
  std::erase_if(entries_, [&](const Entry& entry) { return entry.first == name; });
}

std::vector<std::pair<std::string, Subgraph>> Attributes::Bodies() const {
  std::vector<std::pair<std::string, Subgraph>> bodies;
  for (const auto& [name, value] : entries_) {
    if (const auto* body = std::get_if<Subgraph>(&value)) bodies.emplace_back(name, *body);
  }
  return bodies;
}

Attributes Attributes::With(std::string name, Attribute value) const {
  Attributes changed = *this;
  changed.Set(std::move(name), std::move(value));
  return changed;
}

const Attribute* Attributes::Find(std::string_view name) const {
  for (const auto& [key, value] : entries_) {
    if (key == name) return &value;
  }
  return nullptr;
}

}  // namespace ortt
