// The named constants that configure a node.
#pragma once

#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "core/tensor/tensor.h"

namespace ortt {

struct Graph;

// The body of a node. It reads nothing from outside: the values that it uses from the enclosing
// graph are passed as the last inputs of both the body and the node.
using Subgraph = std::shared_ptr<const Graph>;

// std::monostate stands for a kind of attribute that the IR cannot hold.
using Attribute = std::variant<std::monostate, int64_t, float, std::string, Dims,
                               std::vector<float>, std::vector<std::string>, Tensor, Subgraph>;

class Attributes {
 public:
  using Entry = std::pair<std::string, Attribute>;

  Attributes();
  Attributes(std::initializer_list<Entry> entries);
  Attributes(const Attributes&);
  Attributes(Attributes&&) noexcept;
  Attributes& operator=(const Attributes&);
  Attributes& operator=(Attributes&&) noexcept;
  ~Attributes();

  void Set(std::string name, Attribute value);
  void Erase(std::string_view name);
  bool Has(std::string_view name) const { return Find(name) != nullptr; }

  // Throws if the attribute is missing or of another type.
  template <typename T>
  const T& Get(std::string_view name) const {
    const T* value = std::get_if<T>(Find(name));
    ORTT_CHECK(value, "the attribute '{}' is missing or has the wrong type", name);
    return *value;
  }

  template <typename T>
  T Get(std::string_view name, T fallback) const {
    if (Has(name)) return Get<T>(name);
    return fallback;
  }

  int64_t Int(std::string_view name, int64_t fallback) const { return Get(name, fallback); }
  bool Flag(std::string_view name, bool fallback = false) const { return Int(name, fallback) != 0; }
  std::string Text(std::string_view name, std::string fallback) const {
    return Get(name, std::move(fallback));
  }

  std::vector<std::pair<std::string, Subgraph>> Bodies() const;

  // A copy with one attribute set.
  Attributes With(std::string name, Attribute value) const;

  const std::vector<Entry>& entries() const { return entries_; }
  bool operator==(const Attributes& other) const;

 private:
  const Attribute* Find(std::string_view name) const;

  std::vector<Entry> entries_;
};

}  // namespace ortt
