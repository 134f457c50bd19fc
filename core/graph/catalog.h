// ONNX's operator schemas and ours, in one plain form.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "onnx_schemas/schemas.h"

namespace ortt {

struct CatalogEntry {
  struct Port {
    std::string name, type, doc;
    Arity arity = Arity::kOne;
  };
  struct Setting {
    std::string name, type, doc;
    bool required = false;
  };

  std::string op;  // As a node names it.
  std::string doc;
  std::vector<int> versions;  // The opsets that changed it. Other fields describe the newest.
  bool is_deprecated = false;
  std::vector<Port> inputs, outputs;
  std::vector<Setting> attributes;
  std::map<std::string, std::vector<std::string>> types;  // What each type variable can be.
};

// ONNX's own domain and then ours, each in order of name.
std::vector<CatalogEntry> Catalog();

}  // namespace ortt
