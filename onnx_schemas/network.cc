// The layers of neural networks, and their gradients.
#include "onnx_schemas/schemas.h"

namespace ortt {
namespace {

using enum AttributeType;
using enum Arity;

constexpr Parameter kX = {"x", "The input."};
constexpr Parameter kY = {"y", "The result."};
constexpr Parameter kDy = {"dy", "The gradient of the forward result."};
constexpr Parameter kXShape = {"x_shape", "The shape of the forward input.", kOne, "int64"};
constexpr AttributeSchema kStream = {"stream", kInt, "As for Uniform."};

std::vector<Schema> WindowSchemas() {
  const std::vector<AttributeSchema> window = {
      {"kernel_shape", kInts, "As for Conv."}, {"strides", kInts, "As for Conv."},
      {"pads", kInts, "As for Conv."},         {"dilations", kInts, "As for Conv."},
      {"auto_pad", kString, "As for Conv."},   {"group", kInt, "As for Conv."},
      {"ceil_mode", kInt, "As for MaxPool."},  {"storage_order", kInt, "As for MaxPool."}};
  const Parameter patches = {"patches", "[batch, output positions, channels, kernel positions]"};
  return {
      {"ConvGradInput",
       "The gradient of Conv's input: a transposed convolution.",
       {kDy, {"w", "The weights."}, kXShape},
       {kY},
       window},
      {"ConvGradWeight",
       "The gradient of Conv's weights.",
       {kDy, kX, {"w_shape", "The shape of the weights.", kOne, "int64"}},
       {kY},
       window},
      {"MaxPoolGrad",
       "Gives each window's gradient to its first largest element.",
       {kDy, kX},
       {kY},
       window},
      {"MaxPoolIndices",
       "The second output of MaxPool.",
       {kX},
       {{"indices", "", kOne, "int64"}},
       window},
      {"Unfold", "Copies out each window of x, with zeros for padding.", {kX}, {patches}, window},
      {"Fold",
       "Adds each window back into its place: the transpose of Unfold.",
       {patches, kXShape},
       {kY},
       window},
  };
}

std::vector<Schema> AttentionSchemas() {
  const std::vector<Parameter> inputs = {
      {"query", "[batch, heads, queries, width]"},
      {"key", "[batch, key heads, keys, width]. Consecutive heads share a key head."},
      {"value", "[batch, key heads, keys, value width]"},
      {"scale", "A scalar that multiplies the scores.", kOne, "any"},
      {"ratio", "A scalar: the share of the weights that dropout zeroes.", kOne, "any"},
      {"mask", "Broadcasts to the scores. True keeps a score, and a float is added.", kOptional,
       "any"},
      {"seed", "As for Uniform; needed if the ratio is not 0.", kOptional, "int64"}};
  const Parameter statistics = {"statistics",
                                "For each query: the largest score, and 1 over "
                                "the sum of the exponentials below it."};
  const std::vector<AttributeSchema> attributes = {
      {"is_causal", kInt, "1 hides key j from query i where j > i."}, kStream};
  std::vector<Parameter> grad_inputs = inputs;
  grad_inputs.insert(grad_inputs.end(), {kY, statistics, kDy});
  const Parameter logarithms = {
      "statistics", "For each query, the logarithm of the sum of its exponentials.", kOne, "any"};
  const Parameter drawn = {"drawn", "The random state that the kernel drew from.", kOne, "int64"};
  std::vector<Parameter> torch_grad_inputs = inputs;
  torch_grad_inputs.insert(torch_grad_inputs.end(), {kY, logarithms, kDy, drawn});
  std::vector<AttributeSchema> in_torch = attributes;
  in_torch.push_back(
      {"kernels", kStrings, "Those that may serve, in order: flash, efficient or cpu."});
  return {
      {"Attention",
       "softmax(scale * query * key^T + mask) * value, without storing the scores. A query that "
       "sees no key gives zeros.",
       inputs,
       {kY, statistics},
       attributes},
      {"AttentionGrad",
       "The gradients of Attention.",
       grad_inputs,
       {{"d_query", ""}, {"d_key", ""}, {"d_value", ""}},
       attributes},
      {"UnlessCausal",
       "An empty list if planning can prove that the mask only hides later keys, and else the "
       "mask. TorchAttention takes such a list for a causal mask.",
       {{"mask", "A mask that is added to scores."}},
       {kY}},
      {"TorchAttention",
       "Attention that ORTModule may leave to one of torch's fused kernels.",
       inputs,
       {kY, logarithms, drawn},
       in_torch},
      {"TorchAttentionGrad",
       "The gradients of TorchAttention.",
       torch_grad_inputs,
       {{"d_query", ""}, {"d_key", ""}, {"d_value", ""}},
       in_torch},
  };
}

std::vector<Schema> RecurrentSchemas() {
  const Parameter projected = {"projected", "[steps, batch, gates * width]: the inputs' share."};
  const Parameter weights = {"weights", "[gates * width, width]: the recurrent weights."};
  const Parameter h0 = {"h0", "[batch, width]"};
  const Parameter states = {"states", "[steps + 1, batch, width], starting with h0."};
  const Parameter cells = {"cells", "[steps + 1, batch, width], starting with c0."};
  const Parameter gates = {"gates", "[steps, batch, 4 * width], for the gradient."};
  return {
      {"GruScan",
       "The recurrence of a GRU, with the gates reset, update and new, and the reset applied "
       "after the recurrent product.",
       {projected, weights, h0, {"bias", "[3 * width]: the recurrent bias."}},
       {states, gates}},
      {"GruScanGrad",
       "Runs GruScan backwards.",
       {weights, states, gates, {"d_states", ""}},
       {{"d_projected", ""}, {"d_h0", ""}, {"d_recurrent", "Of the recurrent product."}}},
      {"LstmScan",
       "The recurrence of an LSTM, with the gates input, forget, cell and output.",
       {projected, weights, h0, {"c0", "[batch, width]"}},
       {states, cells, gates}},
      {"LstmScanGrad",
       "Runs LstmScan backwards.",
       {weights, cells, gates, {"d_states", "", kOptional}, {"d_cells", "", kOptional}},
       {{"d_projected", ""}, {"d_h0", ""}, {"d_c0", ""}}},
  };
}

std::vector<Schema> RaggedSchemas() {
  const Parameter rows = {"x", "[rows, K], in the order of their groups."};
  const Parameter ends = {"ends", "[groups]: the row before which each ends.", kOne, "int64"};
  return {
      {"RaggedMatMul",
       "Multiplies each group of rows by a matrix of its own. Rows after the last give zeros.",
       {rows, {"weights", "[groups, K, N]"}, ends},
       {{"y", "[rows, N]"}}},
      {"RaggedMatMulGrad",
       "The gradient of RaggedMatMul's weights.",
       {rows, kDy, ends},
       {{"dweights", "[groups, K, N]"}}},
  };
}

std::vector<Schema> CtcSchemas() {
  Schema loss = {
      "CtcLoss",
      "The loss of connectionist temporal classification, for each sequence of a batch.",
      {{"scores", "[frames, batch, classes], from a log-softmax."},
       {"targets", "[batch, labels], padded.", kOne, "int64"},
       {"input_lengths", "[batch]", kOne, "int64"},
       {"target_lengths", "[batch]", kOne, "int64"}},
      {{"losses", "[batch]"}},
      {{"blank", kInt, "The class that stands for no label. By default, 0."},
       {"zero_infinity", kInt, "Whether a target that cannot fit has no loss and no gradient."}}};
  Schema gradient = {"CtcLossGrad",
                     "The gradient of CtcLoss, for the logits whose log-softmax the scores are.",
                     loss.inputs,
                     {kY},
                     loss.attributes};
  gradient.inputs.push_back(kDy);
  return {loss, gradient};
}

}  // namespace

std::vector<Schema> NetworkSchemas() {
  const Parameter logits = {"logits", "[rows, classes]"};
  const Parameter labels = {"labels", "[rows], int64.", kOne, "int64"};
  const Parameter statistics = {"statistics", "[rows, 2], as for Attention."};
  const AttributeSchema ignore = {"ignore_index", kInt, "A label whose loss is 0.", true};
  std::vector<Schema> schemas = {
      {"Moments",
       "The mean and the biased variance, with the reduced axes kept. Both are 0 for no elements.",
       {kX, {"axes", "The axes to reduce.", kOne, "int64"}},
       {{"mean", ""}, {"variance", ""}}},
      {"GroupMoments",
       "For each channel of each sample, the Moments of its group of channels.",
       {{"X", "[batch, channels, space...]"},
        {"groups", "A scalar that divides the number of channels.", kOne, "int64"}},
       {{"mean", "[batch, channels, 1...]"}, {"variance", "The same shape."}}},
      {"Standardize",
       "The last steps of a normalisation layer: (x - mean) / sqrt(variance + epsilon) * weight + "
       "bias. The inputs broadcast.",
       {kX,
        {"mean", "", kOptional},
        {"variance", ""},
        {"epsilon", ""},
        {"weight", "", kOptional},
        {"bias", "", kOptional}},
       {kY},
       {{"per_channel", kInt,
         "1 if the weight is small enough to multiply into the statistics first."}}},
      {"HardTanh",
       "Clip, with no gradient at the bounds.",
       {kX, {"low", "A scalar.", kOptional}, {"high", "A scalar.", kOptional}},
       {kY}},
      {"Dropout",
       "x / (1 - ratio) where Uniform is at least the ratio, and x * 0 elsewhere.",
       {kX, {"ratio", "A scalar.", kOne, "any"}, {"seed", "As for Uniform.", kOne, "int64"}},
       {kY},
       {kStream}},
      {"Kept",
       "True where Dropout keeps an element.",
       {{"seed", "As for Uniform.", kOne, "int64"},
        {"shape", "The result's shape.", kOne, "int64"},
        {"ratio", "A scalar.", kOne, "any"}},
       {{"kept", "", kOne, "bool"}},
       {kStream}},
      {"RoiSamples",
       "RoiAlign, with its attributes, once the most samples that a bin takes is known.",
       {kX,
        {"rois", "As for RoiAlign."},
        {"batch_indices", "As for RoiAlign.", kOne, "int64"},
        {"most_samples", "Along the height and along the width.", kOne, "int64"}},
       {kY},
       {{"coordinate_transformation_mode", kString, "As for RoiAlign."},
        {"mode", kString, "As for RoiAlign."},
        {"output_height", kInt, "As for RoiAlign."},
        {"output_width", kInt, "As for RoiAlign."},
        {"sampling_ratio", kInt, "As for RoiAlign."},
        {"spatial_scale", kFloat, "As for RoiAlign."}}},
      {"CrossEntropy",
       "-log softmax(logits)[label] for each row.",
       {logits, labels},
       {{"losses", "[rows]"}, statistics},
       {ignore}},
      {"CrossEntropyGrad",
       "The gradient of CrossEntropy.",
       {logits, labels, statistics, kDy},
       {kY},
       {ignore}},
  };
  for (const auto& family :
       {WindowSchemas(), AttentionSchemas(), RecurrentSchemas(), RaggedSchemas(), CtcSchemas()}) {
    schemas.insert(schemas.end(), family.begin(), family.end());
  }
  return schemas;
}

}  // namespace ortt
