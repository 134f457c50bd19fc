// ONNX models.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "ortt/operators.h"

namespace ORTT_NAMESPACE {

// A model never changes, so its copies share it.
class ORTT_EXPORT Model {
 public:
  // External data must lie inside the model's folder. Both throw for a PythonOp node that
  // `extensions` has no function for.
  static Model Load(const std::filesystem::path& path, const Extensions& extensions = {});
  static Model FromBytes(std::string_view bytes, const Extensions& extensions = {});

  // The names of the weights that are trained by default.
  std::vector<std::string> weights() const;

 private:
  friend Access;
  struct Inner;

  Model() = default;

  std::shared_ptr<const Inner> inner_;
};

struct DifferentiateOptions {
  // Inputs or initializers. By default, the weights.
  std::optional<std::vector<std::string>> wrt;
  // By default, each float output.
  std::optional<std::vector<std::string>> outputs;
  // Uses standard operators only, so that any ONNX runtime can run the result.
  bool portable = false;
};

// Writes the model with its backward pass appended. It takes the model's inputs, then `<y>_grad`
// for each of `outputs`. It gives the model's outputs, then `<x>_grad` for each of `wrt`.
ORTT_EXPORT void Differentiate(const Model& model, const std::filesystem::path& result,
                               const DifferentiateOptions& options = {});

}  // namespace ORTT_NAMESPACE
