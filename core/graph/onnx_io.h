// Conversion between the IR and serialized ONNX models.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "core/graph/graph.h"
#include "core/io/files.h"
#include "core/tensor/dense.h"

namespace ortt {

// The version of ONNX's own domain that saved models import, unless they came from a newer one.
inline constexpr int kOnnxOpset = 23;

using Metadata = std::map<std::string, std::string>;

// The torch module that a model was exported from.
struct Provenance {
  std::vector<std::string> parameters;
  std::map<std::string, std::vector<std::string>> folded_from;  // By value: the tensors behind it.
};

struct Model {
  Graph graph;  // Only inputs and constants have types until the graph is normalised.
  int opset = kOnnxOpset;
  std::string producer;
  Metadata metadata;
  std::optional<Provenance> provenance;
  std::string skeleton;       // The file, less the contents of its initializers.
  std::set<Path> data_files;  // Those that hold its external data.
};

// Inlines the model's own functions, and checks each node against its schema, where it has one.
// Initializers become constants. External data must lie inside `folder`.
Model LoadOnnx(std::string_view bytes, const std::optional<Path>& folder = std::nullopt);

// The same for a file. Errors name it.
Model LoadOnnxFile(const Path& path);

// A function that the model defines, as a model with the same inputs and initializers.
Model LoadOnnxFunction(const Model& model, const std::string& name);

// A model's nodes, with no inputs or outputs. It reads models whose values the IR cannot hold.
std::vector<Node> LoadOnnxNodes(std::string_view bytes);

std::string SaveOnnx(const Graph& graph);

// A checksum of what a loaded model computes from its inputs and from the initializers that
// `weights` names. Checkpoints store it, so it must not change between releases.
std::string Fingerprint(const Model& model, const NamedTensors& weights);

// These three write atomically. Past 2 GB, the tensors go to a second file, `path` + ".data".
void SaveOnnxFile(const Graph& graph, const Metadata& metadata, const Path& path);

// Writes a serialized model, with `weights` as initializers in place of the inputs of their names.
void SaveWithWeights(std::string_view bytes, const NamedTensors& weights, const Path& path);

// Writes the model in its own opset and operators, with dropout off and running batch-norm
// statistics. `weights` replace the initializers or inputs of their names. With `outputs`, it keeps
// only what those values need.
void SaveForInference(const Model& model, const NamedTensors& weights,
                      const std::vector<std::string>& outputs, const Path& path);

}  // namespace ortt
