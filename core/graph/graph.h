// The IR: a list of pure nodes over typed values, each value written once.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "core/graph/attributes.h"

namespace ortt {

// An index into Graph::values.
using ValueId = int32_t;
using ValueIds = std::vector<ValueId>;

// An optional input or output that is left out.
inline constexpr ValueId kNoValue = -1;

// Attribute: how many trailing inputs of a node and its bodies are implicitly captured in ONNX.
inline constexpr const char* kCaptured = "captured";

// In a specialised graph: a node that stands for one of a model's repeated layers. Its attribute
// "body" is specialised and optimised, and each node there is named by an index into the attribute
// "names". No file may use an operator of the domain "internal".
inline constexpr const char* kBlock = "internal::Block";

// In an optimised graph, a flag on a node whose kernel does more than its operator defines, such as
// converting to a half type. The types and shapes of the node's values say what it does.
inline constexpr const char* kIsAdapted = "is_adapted";

// A size that a model declares: a number, a symbol's name, or "" for unknown.
using DeclaredSize = std::variant<int64_t, std::string>;

struct ValueInfo {
  std::string name;
  DType dtype = DType::kUnknown;
  std::optional<Dims> shape;  // Known for constants, and for every value in a specialised graph.
  Tensor constant;
  std::optional<std::vector<DeclaredSize>> declared_shape;
  bool holds_sizes = false;  // On a graph input: its contents follow from shapes, not from data.
  bool is_donated = false;   // On a graph input: a run may write over it. It overlaps no other.
  // For a file's tensor of 4-bit integers: its shape. The value is a list of its bytes, as int8 if
  // the integers are signed, with the first of each pair in the low bits.
  std::optional<Dims> nibbles;
};

// Constants up to this size are compared by their contents, so that equal ones can be merged.
inline constexpr int64_t kMostElementsToCompare = 16;
inline bool IsSmallConstant(const ValueInfo& info) {
  return info.constant && info.constant.count() <= kMostElementsToCompare;
}

struct Node {
  std::string op;  // "Add" in ONNX's own domain, and "domain::Name" in any other.
  ValueIds inputs;
  ValueIds outputs;
  Attributes attributes;
  std::string name;  // A node made from another, such as its gradient, is named after it.
};

struct Graph {
  std::vector<ValueInfo> values;
  std::vector<Node> nodes;  // Each comes after the nodes that it reads from.
  ValueIds inputs;
  ValueIds outputs;
  int opset = 0;  // The source model's opset, whose newest operators the graph may still have.

  ValueId AddValue(ValueInfo info);
  const Dims& shape(ValueId value) const { return values[value].shape.value(); }

  // Appends the nodes of `callee`, which read `arguments` in place of its inputs. Returns the
  // values that stand for its outputs.
  ValueIds Inline(const Graph& callee, const ValueIds& arguments);

  // For each value, the index of the node that writes it, or -1.
  std::vector<int> Producers() const;

  // For each value, how many node inputs and graph outputs read it.
  std::vector<int> UseCounts() const;
};

// Throws unless every value is written once, before it is read.
void Verify(const Graph& graph);

// "node 'fc1' (MatMul of float32[2, 3], float32[3, 4])", with the shapes that are known.
std::string Describe(const Graph& graph, const Node& node);

// Nodes in a shared plan are named by numbers. In a text that contains a result of Describe, this
// replaces the node's number with that entry of `names`.
std::string WithNodeName(std::string text, std::span<const std::string> names);

// Copies nodes into a new graph, which gets only the values that they mention.
class GraphExtractor {
 public:
  explicit GraphExtractor(const Graph& source) : source_(source) {}

  void AddNode(Node node);

  // Sets the outputs and the inputs. Values that were read, but are neither written nor constant,
  // are first appended to `inputs` if it lacks them. Both lists hold ids of the source graph.
  Graph Finish(ValueIds& inputs, const ValueIds& outputs);

 private:
  ValueId Map(ValueId value, bool is_read);

  const Graph& source_;
  Graph graph_;
  std::unordered_map<ValueId, ValueId> mapped_;
  ValueIds free_;
};

}  // namespace ortt
