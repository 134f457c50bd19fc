#include "onnx_schemas/schemas.h"

namespace ortt {

const std::vector<Schema>& AllSchemas() {
  static const std::vector<Schema> schemas = [] {
    std::vector<Schema> all;
    for (const auto& family : {HostSchemas(), NetworkSchemas(), RecognizedSchemas(),
                               TensorSchemas(), TrainingSchemas()}) {
      all.insert(all.end(), family.begin(), family.end());
    }
    return all;
  }();
  return schemas;
}

const Schema* FindSchema(std::string_view name) {
  for (const Schema& schema : AllSchemas()) {
    if (schema.name == name) return &schema;
  }
  return nullptr;
}

}  // namespace ortt
