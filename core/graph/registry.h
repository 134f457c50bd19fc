// What the runtime knows about each operator, apart from its kernels.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/graph/builder.h"

namespace ortt {

// What a gradient rule is given: the forward call, its outputs, and their gradients.
struct Backward : Call {
  Values outputs;
  Values gradients;         // Empty for an output that the loss does not reach.
  std::vector<bool> needs;  // For each input, whether its gradient is wanted.
  Value x, y, dy;           // The first input, output and gradient.
};

// Returns a gradient for each input. Unneeded ones may be empty, or left off the end of the list.
// The sweep undoes an element-wise operator's broadcasting. A gradient can turn out absent at run
// time, and then so is everything computed from it. So sum the terms that come from different
// outputs with ortt::Accumulate, never with Add.
using GradientRule = std::function<Values(const Backward&)>;

// Returns the call's outputs in terms of other operators, or nothing to leave the call alone.
using Decomposition = std::function<Values(const Call&)>;

// What the runtime does with a forward result that backward could use.
enum class Saving {
  kIfNeeded,
  kAlways,        // It is so small that backward may count on having it.
  kInputInstead,  // It is larger than its input, and almost free to recompute.
  kNever,  // It is many times larger than its inputs. Backward makes it, and what follows, again.
};

// What an input is to its operator. It helps to tell a model's weights from its other constants.
enum class InputRole {
  kData,
  kSetting,    // It configures the operator, as a bound, a ratio or a quantisation scale does.
  kInLayer,    // An operand of a layer, where even a single number may be a weight.
  kMatrix,     // A layer's matrix or filters, which an exporter may have transposed or folded.
  kStatistic,  // A running mean or variance.
  kFixed,  // It could be trained, but by design is not, as a window or an integer layer's scale.
};

struct OpDef {
  std::string name;
  std::string profiled_as;  // If given, a profile counts its time under this other operator.
  int since = 1;            // The opset from which the operator has the form defined here.

  // Rewrites a call from an opset older than `since` in terms of current operators.
  std::function<Values(const Call&, int opset)> lift;

  // The element type of an output. By default, that of the first input.
  std::function<DType(const Call&, int output)> type;

  // Checks the inputs, and gives the outputs' shapes. Kernels rely on these checks.
  std::function<std::vector<Dims>(const Call&)> shapes;

  // The inputs whose contents planning needs.
  std::vector<int> size_inputs;

  // For an operator that only rearranges its first input: the result as a view of that input, or
  // nothing if strides cannot express it. It must succeed for a row-major input.
  std::function<std::optional<View>(const Call&, const Layout& input, const Dims& shape)> view;

  // Applied before differentiation, so it may not look at shapes.
  Decomposition expand;
  // Tried first when planning.
  Decomposition simplify;
  // Applied when planning, if no provider takes the call.
  Decomposition lower;
  // For an ortt operator: its equivalent in standard ONNX operators. It may not look at shapes.
  Decomposition portable;
  // For an operator that is differentiated through `lower`: the gradient of one input in standard
  // operators, or an empty Value if there is no such form.
  std::function<Value(const Call&, Value dy, int64_t input)> portable_gradient;

  GradientRule gradient;
  // Whether a gradient passes from an output to an input, given that both are floats. Default: yes.
  std::function<bool(const Call&, int input, int output)> passes;

  // The inputs from this index on are gradients, which may be absent so long as one is present.
  std::optional<int> optional_gradients_from;

  // The multiplications behind each element of the result, given the shapes of the first two
  // inputs. A memory budget drops the results that are cheapest to compute again.
  std::function<int64_t(const Dims& first, const Dims& second)> depth;
  // Whether forward should save the result for backward. By default, kIfNeeded.
  std::function<Saving(const Attributes&, DType first_input)> saving;
  // For a view: the best memory order for its input, given the order that the readers of its output
  // prefer. An empty order means no preference.
  std::function<Dims(const Attributes&, int64_t input_rank, const Dims& preferred)> input_order;

  // For control flow, which has bodies: the types that a body's leading inputs get where the node
  // leaves them out.
  std::optional<std::vector<DType>> body_defaults;

  bool copies = false;       // Its result is its first input, if their types are equal.
  bool elementwise = false;  // Its inputs broadcast, and each result needs one element of each.
  bool rearranges = false;   // It is a view, so backward repeats it instead of saving it.
  bool reads_shape_only = false;  // Its result does not depend on its input's contents.
  bool dynamic = false;           // Its outputs' shapes or presence are known only once it has run.
  bool has_effects = false;       // It is never dropped, merged or repeated.
  bool expands_late = false;      // `expand` waits for planning, so that `gradient` is used.
  bool prefers_cpu = false;   // `lower` is so slow that a GPU does better to leave it to the CPU.
  bool keeps_halves = false;  // Planning does not widen its half inputs.
  bool is_never_repeated = false;  // Backward saves its result, whatever the memory budget.
  bool reads_nibbles = false;      // `expand` takes the inputs that ValueInfo::nibbles describes.
  bool is_foreign = false;  // Another runtime defines it, so a program may bring its own version.

  // The role of each input. The last role also holds for any further inputs.
  std::vector<InputRole> roles = {InputRole::kData};

  bool IsSizeInput(int index) const {
    return std::ranges::find(size_inputs, index) != size_inputs.end();
  }

  DType OutputType(const Call& call, int output) const {
    return type ? type(call, output) : call[0].dtype();
  }
};

// The few operators that core's own passes emit. training_ops says which they are.
struct Glue {
  std::string identity;
  std::string shape;
  Value (*cast)(Value x, DType dtype);
  Value (*zeros)(Value of_type, Value of_shape);
  Value (*accumulate)(const Values& terms);  // Sums gradients that may be absent.
  Value (*unbroadcast)(Value gradient, Value input);
};

// Operator definitions, gradient builders included, by qualified name.
class Registry {
 public:
  explicit Registry(Glue glue);

  const Glue& glue() const { return glue_; }

  void Add(OpDef def);
  const OpDef* Find(const std::string& op) const;
  const OpDef& Get(const std::string& op) const;
  OpDef& Edit(const std::string& op);

  // Replaces an operator's gradient rule, or gives a rule to the models' functions of that name.
  void SetGradient(const std::string& op, GradientRule rule);

  // Whether SetGradient has changed an operator that was already defined.
  bool has_replaced_gradients() const { return has_replaced_gradients_; }
  // Whether it has been called at all.
  bool has_custom_gradients() const { return has_custom_gradients_; }

  const std::unordered_map<std::string, OpDef>& ops() const { return ops_; }

 private:
  Glue glue_;
  bool has_replaced_gradients_ = false, has_custom_gradients_ = false;
  std::unordered_map<std::string, OpDef> ops_;
};

// For OpDef::type: the type of an output of the node's attribute "body".
DType TypeOfBodyOutput(const Call& call, int output);
// The same for any body.
DType OutputType(const Graph& body, size_t index);

// A builder that applies the operators' expansions.
class Expander : public Builder {
 public:
  using Builder::Builder;

  Values Emit(const Call& call) override;
};

}  // namespace ortt
