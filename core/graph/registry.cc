#include "core/graph/registry.h"

namespace ortt {

void Registry::Add(OpDef def) {
  const std::string name = def.name;
  const bool is_new = ops_.emplace(name, std::move(def)).second;
  ORTT_CHECK(is_new, "the operator {} is already registered", name);
}

const OpDef* Registry::Find(const std::string& op) const {
  const auto entry = ops_.find(op);
  return entry == ops_.end() ? nullptr : &entry->second;
}

const OpDef& Registry::Get(const std::string& op) const {
  const OpDef* def = Find(op);
  if (!def) Fail<ErrorKind::kUnsupported>("the operator {} is not supported", op);
  return *def;
}

OpDef& Registry::Edit(const std::string& op) { return ops_.at(Get(op).name); }

}  // namespace ortt
