// The schemas of the operators that ONNX lacks. They stay out of ONNX's global registry.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace ortt {

inline constexpr std::string_view kDomain = "ortt";

// The operator with which the loader marks the results of a function that it has inlined.
inline constexpr std::string_view kFunctionResult = "FunctionResult";

enum class Arity { kOne, kOptional, kVariadic };

// The numbers are those of ONNX's AttributeProto.
enum class AttributeType { kFloat = 1, kInt = 2, kString = 3, kInts = 7, kStrings = 8 };

struct Parameter {
  std::string_view name;
  std::string_view doc;
  Arity arity = Arity::kOne;
  // An element type such as "int64". Parameters marked "T" share one type, and "any" allows any.
  std::string_view type = "T";
};

struct AttributeSchema {
  std::string_view name;
  AttributeType type = AttributeType::kInt;
  std::string_view doc;
  bool required = false;
};

struct Schema {
  std::string_view name;
  std::string_view doc;
  std::vector<Parameter> inputs;
  std::vector<Parameter> outputs;
  std::vector<AttributeSchema> attributes;
};

const std::vector<Schema>& AllSchemas();

// Looks up a name without its domain. Returns null if there is no such operator.
const Schema* FindSchema(std::string_view name);

// The families that AllSchemas joins.
std::vector<Schema> HostSchemas();
std::vector<Schema> NetworkSchemas();
std::vector<Schema> RecognizedSchemas();
std::vector<Schema> TensorSchemas();
std::vector<Schema> TrainingSchemas();

}  // namespace ortt
