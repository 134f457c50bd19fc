// Where the schemas in ONNX's library differ from its specification, or from real models.
#pragma once

#include <array>
#include <string_view>

namespace ortt {

// An attribute that an operator has from `opset` on, and that the library does not know yet.
struct Addition {
  int opset;
  std::string_view op, attribute;
};

inline constexpr auto kAdditions = std::to_array<Addition>({
    {25, "Attention", "left_window_size"},
    {25, "Attention", "right_window_size"},
    {28, "SpaceToDepth", "mode"},
    {29, "CausalConvWithState", "dilation"},
    {29, "HammingWindow", "alpha"},
    {29, "HammingWindow", "beta"},
    {29, "LinearAttention", "v_num_heads"},
    {29, "MeanVarianceNormalization", "epsilon"},
});

// Whether the last of a node's `count` outputs is one that the library does not know yet.
constexpr bool HasAddedOutput(std::string_view op, int opset, int count) {
  return op == "LinearAttention" && opset >= 29 && count == 3;
}

// The opset whose schema to check a node against. The library marks the GroupNormalization of
// opset 18 as withdrawn, but models have it.
constexpr int OpsetToCheck(std::string_view op, int opset) {
  return op == "GroupNormalization" && opset < 21 ? 21 : opset;
}

}  // namespace ortt
