// Operators that call back into the program that runs the graph.
#include "onnx_schemas/schemas.h"

namespace ortt {
namespace {

using enum AttributeType;
using enum Arity;

Schema HostCall(std::string_view name, std::string_view doc, std::string_view func_name_doc) {
  return {name,
          doc,
          {{"inputs",
            "The tensor arguments, in call order. After them come the tensors and sizes that are "
            "nested in other arguments, which get no gradient.",
            kVariadic, "any"}},
          {{"context", "A handle for PythonOpGrad. It lives as long as the run's saved tensors.",
            kOne, "int64"},
           {"outputs", "The tensor results, then the new contents of each input that is changed.",
            kVariadic, "any"}},
          {{"func_name", kString, func_name_doc, true},
           {"call_id", kInt, "The call's index in the run's table, which holds its objects.", true},
           {"input_convention", kString,
            "A letter for each of ALL the arguments: 'd' for a tensor, and 'c' for anything else.",
            true},
           {"input_requires_grads", kInts, "A flag for each of ALL the arguments.", true},
           {"input_constants", kStrings,
            "For each NON-TENSOR argument: its Python literal, or its type in angle brackets."},
           {"output_tensor_types", kInts, "The element type of each of `outputs`.", true},
           {"output_tensor_requires_grads", kInts, "A flag for each of `outputs`.", true}}};
}

}  // namespace

std::vector<Schema> HostSchemas() {
  return {
      HostCall("PythonOp",
               "Calls a torch.autograd.Function. It runs exactly once, in order with the other "
               "host nodes, even if nothing reads its results.",
               "The Function's module and qualified name."),
      HostCall("ATen", "Calls a torch operator, and takes torch's gradient for it.",
               "The operator's name and overload."),
      {"PythonOpGrad",
       "Runs the backward of a PythonOp or an ATen node.",
       {{"context", "From the forward node.", kOne, "int64"},
        {"gradients", "One for each of the forward node's `outputs`; any may be absent.", kVariadic,
         "any"}},
       {{"input_gradients", "One for each TENSOR argument; absent where backward gives None.",
         kVariadic, "any"}},
       {{"func_name", kString, "As on the forward node.", true},
        {"output_convention", kString,
         "The forward node's input_convention, which covers ALL the arguments.", true},
        {"output_tensor_types", kInts, "The element type of each TENSOR argument.", true},
        {"output_tensor_requires_grads", kInts, "A flag for each TENSOR argument.", true}}},
  };
}

}  // namespace ortt
