// General tensor operators, and those that steer gradients.
#include "onnx_schemas/schemas.h"

namespace ortt {

std::vector<Schema> TensorSchemas() {
  using enum AttributeType;
  using enum Arity;
  const Parameter x = {"x", "The input."};
  const Parameter y = {"y", "The result."};
  const Parameter dy = {"dy", "The gradient of the product."};
  return {
      {"Accumulate",
       "Adds the contributions to a gradient, leaving out those that are absent.",
       {{"terms", "Tensors of one shape.", kVariadic}},
       {y}},
      {"SumToShape",
       "Undoes a broadcast, by summing over the axes that `shape` lacks or has as 1.",
       {x, {"shape", "A shape that broadcasts to that of x."}},
       {y}},
      {"Detach", "x, with no gradient.", {x}, {y}},
      {"Clone", "x, as a tensor that backward does not trace back to its source.", {x}, {y}},
      {"WithGradientOf",
       "x, whose gradient goes to `carrier` instead.",
       {x, {"carrier", "A tensor of the same shape and type."}},
       {y}},
      {"Assert",
       "Fails the run unless every element of the condition is true.",
       {{"condition", "Booleans."}},
       {{"passed", "True."}},
       {{"message", kString, "The error's text.", true},
        {"is_index", kInt, "1 if the error is an index out of range."}}},
      {"Log1p", "log(1 + x), accurate near 0.", {x}, {y}},
      {"Expm1", "exp(x) - 1, accurate near 0.", {x}, {y}},
      {"SliceScatter",
       "x with a slice replaced. The slice is given as for Slice.",
       {x,
        {"updates", "The slice's new contents."},
        {"starts", "As for Slice."},
        {"ends", "As for Slice."},
        {"axes", "As for Slice.", kOptional},
        {"steps", "As for Slice.", kOptional}},
       {y}},
      {"IndexPut",
       "x with the elements that Gather would read replaced, in index order, or added to.",
       {x, {"indices", "As for Gather."}, {"updates", "Of the shape that Gather would give."}},
       {y},
       {{"axis", kInt, "As for Gather."}, {"accumulate", kInt, "1 to add."}}},
      {"UnstableTopK",
       "TopK that orders equal elements as C++'s selection algorithms do, and so as torch does.",
       {x, {"k", "As for TopK. Without it, the whole axis is sorted.", kOptional}},
       {{"values", "As for TopK."}, {"indices", "As for TopK."}},
       {{"axis", kInt, "As for TopK."},
        {"largest", kInt, "As for TopK."},
        {"sorted", kInt, "As for TopK."}}},
      {"MatMulGradA",
       "The gradient of MatMul's first input.",
       {dy, {"b", "The second input."}, {"a_shape", "The first input's shape."}},
       {y}},
      {"MatMulGradB",
       "The gradient of MatMul's second input.",
       {dy, {"a", "The first input."}, {"b_shape", "The second input's shape."}},
       {y}},
      {"Uniform",
       "float32 numbers in [0, 1). Each depends only on the seed, the stream and its position.",
       {{"seed", "An int64 scalar."}, {"shape", "The result's shape."}},
       {y},
       {{"stream", kInt, "Tells apart the draws that share a seed.", true}}},
  };
}

}  // namespace ortt
