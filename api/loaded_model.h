// A model as the library holds it: with its operators, and knowing which initializers are weights.
#pragma once

#include "api/environment.h"
#include "api/host_functions.h"
#include "core/training/training_model.h"

namespace ortt {

// Hides whether the file is an ordinary model or an exported training model.
class LoadedModel {
 public:
  LoadedModel(Model model, Environment environment, HostFunctions functions = {});

  const Model& onnx() const { return model_; }
  const Environment& environment() const { return environment_; }
  const HostFunctions& functions() const { return functions_; }
  const Roles& roles() const { return roles_; }
  const std::optional<Manifest>& manifest() const { return manifest_; }

  // As ChooseTrainable.
  Names Choose(const std::optional<Names>& trainable, const Names& frozen) const {
    return ChooseTrainable(roles_, FindTorchNames(model_), trainable, frozen);
  }

  // The file's own values of all but the constants, and of the constants in `trainable`.
  NamedTensors Weights(const Names& trainable) const;

  Network MakeNetwork(const NamedTensors& weights, Mode mode) const;

  // Throws for a model that SaveForInference would refuse.
  void CheckExportable() const;

  void SaveForInference(const NamedTensors& weights, const Path& path) const;

 private:
  Model model_;
  Environment environment_;
  HostFunctions functions_;
  std::optional<Manifest> manifest_;
  Roles roles_;
};

Names KeysOf(const NamedTensors& tensors);

// Copies `given` into `weights`, in their types. If one does not fit, none changes.
void ReplaceWeights(NamedTensors& weights, const NamedTensors& given);

}  // namespace ortt
