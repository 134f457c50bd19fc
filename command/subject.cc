#include "command/subject.h"

#include "api/losses.h"
#include "core/io/checkpoint.h"

namespace ortt::command {

v1::TrainerOptions OptionsOf(const Subject& subject) {
  v1::TrainerOptions options = subject.options;
  if (subject.loss.ends_with(".onnx")) {
    options.loss = v1::Model::Load(subject.loss);
  } else if (!subject.loss.empty()) {
    options.loss = LossNamed(subject.loss);
  }
  return options;
}

NamedTensors LoadWeights(const Subject& subject, const NamedTensors& present) {
  if (subject.weights.empty()) return {};
  Safetensors file = ReadSafetensors(subject.weights);
  if (IsCheckpoint(file)) {
    VerifyCheckpoint(subject.weights, file);
    std::erase_if(file.tensors, [&](const auto& entry) {
      return entry.first.starts_with("optimizer/") && !present.contains(entry.first);
    });
  }
  return file.tensors;
}

}  // namespace ortt::command
