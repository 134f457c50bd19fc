// Handles with which gradient rules and decompositions write nodes as formulas.
#pragma once

#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace ortt {

class Builder;
class Registry;

// A value of the graph under construction. A default-constructed Value is an omitted input.
class Value {
 public:
  Value() = default;
  Value(Builder* builder, ValueId id) : builder_(builder), id_(id) {}

  explicit operator bool() const { return id_ != kNoValue; }
  ValueId id() const { return id_; }
  Builder& builder() const;
  DType dtype() const { return info().dtype; }

  // Null unless the contents are known.
  const Tensor* constant() const { return info().constant ? &info().constant : nullptr; }

  // These need a graph that is being specialised: gradient rules and expansions may not call them.
  Dims shape() const;
  int64_t rank() const { return std::ssize(shape()); }
  Dims integers() const;
  std::optional<Node> producer() const;

 private:
  const ValueInfo& info() const;

  Builder* builder_ = nullptr;
  ValueId id_ = kNoValue;
};

using Values = std::vector<Value>;

// An operator applied to values. It is the argument of the rules in an OpDef.
struct Call {
  Builder* builder = nullptr;
  std::string op;
  Values inputs;
  Attributes attributes;
  int output_count = 1;

  // The input at `index`, or an empty Value if it is omitted.
  Value operator[](size_t index) const { return index < inputs.size() ? inputs[index] : Value(); }

  // An input has no type if it comes from an unknown operator. The model is then refused anyway.
  bool IsTyped() const;
};

// Appends nodes to a graph, and gives their outputs types.
class Builder {
 public:
  Builder(const Registry& registry, Graph& graph) : registry_(registry), graph_(graph) {}
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  virtual ~Builder() = default;

  virtual Values Emit(const Call& call);
  virtual Value Constant(Tensor tensor);

  Value Get(ValueId id) { return {this, id}; }
  Value Integers(const Dims& values) { return Constant(Tensor::Integers(values)); }
  Value Integer(int64_t value) { return Constant(Tensor::Integer(value)); }
  Value Scalar(DType dtype, double value);

  // The call that a node of this builder's graph makes.
  Call CallOf(const Node& node);

  // The name of the nodes that are appended from now on.
  void set_node_name(std::string name) { node_name_ = std::move(name); }

  const Registry& registry() const { return registry_; }
  Graph& graph() const { return graph_; }

 private:
  const Registry& registry_;
  Graph& graph_;
  std::string node_name_;
};

ValueIds IdsOf(const Values& values);

// Emits a node into the graph that its inputs belong to.
Value Op(std::string op, Values inputs, Attributes attributes = {});
Values Ops(int output_count, std::string op, Values inputs, Attributes attributes = {});

// A scalar constant of the same type as `like`.
Value ScalarLike(Value like, double scalar);

}  // namespace ortt
