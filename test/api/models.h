// Small ONNX models for tests of the public API, written in ONNX's text format.
#pragma once

#include <gmock/gmock.h>

#include <string>

#include "ortt/ortt.h"

namespace ortt::v1 {

// `graph` is the text of a graph in opset 18, which may use the domains "my" and "ortt".
std::string Serialized(const std::string& graph);

inline Model Parse(const std::string& graph, const Extensions& extensions = {}) {
  return Model::FromBytes(Serialized(graph), extensions);
}

inline Tensor Vector(const std::vector<float>& values) { return {{std::ssize(values)}, values}; }

inline std::vector<float> Elements(const Tensor& tensor) {
  return {tensor.values<float>().begin(), tensor.values<float>().end()};
}

template <typename Action>
void ExpectFailure(Action action, const std::string& part) {
  EXPECT_THAT(action, testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr(part)));
}

}  // namespace ortt::v1
