// PythonOp, ATen and their gradient, which calls the host's own backward.
#include "training_ops/definitions/definitions.h"

namespace ortt {
namespace {

int64_t Entry(const Call& c, const char* list, size_t index) {
  const Dims& entries = c.attributes.Get<Dims>(list);
  ORTT_CHECK(index < entries.size(), "the attribute '{}' is too short", list);
  return entries[index];
}

// Narrows input_requires_grads from all the arguments to the tensor ones.
Dims TensorRequiresGrads(const Call& c) {
  const auto& convention = c.attributes.Get<std::string>("input_convention");
  Dims flags;
  for (size_t argument = 0; argument < convention.size(); ++argument) {
    if (convention[argument] == 'd') flags.push_back(Entry(c, "input_requires_grads", argument));
  }
  ORTT_CHECK(flags.size() <= c.inputs.size(), "input_convention names more tensors than it has");
  return flags;
}

Values HostGradient(const Backward& g) {
  const Dims flags = TensorRequiresGrads(g);
  Dims types;
  for (size_t index = 0; index < flags.size(); ++index) {
    types.push_back(static_cast<int64_t>(g[index].dtype()));
  }
  Values inputs = g.gradients;
  inputs[0] = g.outputs[0];
  return Ops(static_cast<int>(flags.size()), "ortt::PythonOpGrad", inputs,
             {{"func_name", g.attributes.Get<std::string>("func_name")},
              {"output_convention", g.attributes.Get<std::string>("input_convention")},
              {"output_tensor_types", types},
              {"output_tensor_requires_grads", flags}});
}

OpDef HostCall(const char* name) {
  return {
      .name = name,
      .type =
          [](const Call& c, int output) {
            return output == 0 ? DType::kOpaque
                               : DTypeFromOnnx(Entry(c, "output_tensor_types", output - 1));
          },
      .gradient = HostGradient,
      .passes =
          [](const Call& c, int input, int output) {
            const Dims flags = TensorRequiresGrads(c);
            return input < std::ssize(flags) && flags[input] != 0 &&
                   Entry(c, "output_tensor_requires_grads", output - 1) != 0;
          },
      .dynamic = true,
      .has_effects = true,
  };
}

}  // namespace

void DefineHostCalls(Registry& registry) {
  registry.Add(HostCall("ortt::PythonOp"));
  registry.Add(HostCall("ortt::ATen"));
  registry.Add({
      .name = "ortt::PythonOpGrad",
      .type = [](const Call& c,
                 int output) { return DTypeFromOnnx(Entry(c, "output_tensor_types", output)); },
      .dynamic = true,
      .has_effects = true,
  });
}

}  // namespace ortt
