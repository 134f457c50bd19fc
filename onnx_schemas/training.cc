// Optimizer steps, and what losses need.
#include "onnx_schemas/schemas.h"

namespace ortt {

std::vector<Schema> TrainingSchemas() {
  using enum AttributeType;
  using enum Arity;
  const auto scalar = [](std::string_view name, std::string_view doc = "A scalar.") {
    return Parameter{name, doc, kOne, "double"};
  };
  const Parameter weight = {"weight", "The tensor that is trained."};
  const Parameter gradient = {"gradient", "Of the weight's shape."};
  const Parameter scale = scalar("gradient_scale", "A scalar that multiplies the gradient first.");
  return {
      {"AdamW",
       "One step of Adam with weight decay, in one pass over memory.",
       {weight,
        gradient,
        scale,
        scalar("learning_rate"),
        scalar("weight_decay"),
        {"mean", "The running mean of the gradient."},
        {"mean_square", "The running mean of its square."},
        scalar("beta1"),
        scalar("beta2"),
        scalar("epsilon"),
        scalar("step", "A scalar: 1 for the first step. Infinity turns bias correction off.")},
       {{"new_weight", ""}, {"new_mean", ""}, {"new_mean_square", ""}},
       {{"decay", kString,
         "'before' the update, as in PyTorch (the default); 'after' it, with epsilon added before "
         "bias correction, as in Hugging Face's form; or added to the 'gradient', as in Adam."}}},
      {"SGD",
       "One step of gradient descent, with PyTorch's momentum and weight decay.",
       {weight,
        gradient,
        scale,
        scalar("learning_rate"),
        scalar("weight_decay"),
        {"velocity", "Zeros at first.", kOptional},
        {"momentum", "A scalar, given with the velocity.", kOptional, "double"}},
       {{"new_weight", ""}, {"new_velocity", "", kOptional}}},
      {"Conform",
       "x under a shape that may differ from its own only in axes of size 1. Any other is an "
       "error.",
       {{"x", "The input."}, {"shape", "The shape that x must have.", kOne, "int64"}},
       {{"y", "The result."}},
       {{"what", kString, "How the error names x.", true}}},
  };
}

}  // namespace ortt
