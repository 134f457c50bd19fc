// The bindings with which Python runs a model on plain bytes, and writes gradient rules.
#include "api/access.h"
#include "api/training_step.h"
#include "python/bindings.h"
#include "python/conversions.h"
#include "python/interrupts.h"
#include "training_ops/definitions/formulas.h"

namespace nb = nanobind;

namespace ortt::python {
namespace {

// An element type, a shape and row-major contents. Unlike DLPack in NumPy, it carries bfloat16.
using Plain = std::tuple<int, Dims, nb::bytes>;

Tensor FromPlain(const Plain& plain) {
  const auto& [dtype, shape, bytes] = plain;
  return TensorOfBytes(DTypeFromOnnx(dtype), shape, Contents(bytes));
}

Plain ToPlain(const Tensor& tensor) {
  return {static_cast<int>(tensor.dtype()), tensor.shape(), AsBytes(BytesOf(RowMajor(tensor)))};
}

std::vector<Plain> Evaluate(const TrainingStep& step, const std::vector<Plain>& given) {
  Tensors tensors;
  for (const Plain& plain : given) tensors.push_back(FromPlain(plain));
  {
    const WithoutGil no_gil;
    tensors = step.Forward(std::move(tensors), {ThreadsOrDefault(0)}).outputs();
  }
  std::vector<Plain> results;
  for (const Tensor& tensor : tensors) results.push_back(ToPlain(tensor));
  return results;
}

// The graph that a gradient rule adds nodes to. Python may keep a reference to this object, so it
// is closed when the rule returns, and any later use throws.
class RuleBuilder {
 public:
  explicit RuleBuilder(Builder* builder) : builder_(builder) {}

  void Close() { builder_ = nullptr; }

  Value Get(ValueId id) const {
    ORTT_CHECK(id >= kNoValue && id < std::ssize(builder().graph().values),
               "there is no such value");
    return builder().Get(id);
  }

  ValueId Constant(const Plain& plain) const { return builder().Constant(FromPlain(plain)).id(); }

  ValueIds Emit(const std::string& op, const ValueIds& inputs, const v1::Attributes& attributes,
                int outputs) const {
    ORTT_CHECK(outputs > 0 && outputs <= 1024, "an operator cannot have {} outputs", outputs);
    const OpDef& def = builder().registry().Get(op);
    Call call{&builder(), def.name, {}, v1::Access::Unwrap(attributes), outputs};
    for (const ValueId id : inputs) call.inputs.push_back(Get(id));
    Values results = builder().Emit(call);
    results.resize(outputs);
    return IdsOf(results);
  }

 private:
  Builder& builder() const {
    ORTT_CHECK(builder_, "a gradient rule's values cannot be used after it has returned");
    return *builder_;
  }

  Builder* builder_;
};

Values ApplyRule(nb::handle rule, const Backward& g) {
  const nb::gil_scoped_acquire gil;  // A rule may be called while a run is being planned.
  const auto builder = std::make_shared<RuleBuilder>(g.builder);
  const std::shared_ptr<void> closer(nullptr, [&](void*) { builder->Close(); });
  const nb::object ids = rule(builder, IdsOf(g.inputs), IdsOf(g.outputs), IdsOf(g.gradients),
                              g.needs, v1::Access::Wrap(g.attributes));
  Values gradients;
  for (const ValueId id : nb::cast<ValueIds>(ids)) {
    const Value input = g[gradients.size()];
    // This undoes a broadcast, and refuses any other shape than the input's.
    gradients.push_back(id != kNoValue && input ? SumToShape(builder->Get(id), ShapeOf(input))
                                                : Value());
  }
  return gradients;
}

// It edits a copy of the registry, so that existing programs keep the rules that they were made
// with.
void RegisterGradient(Environment& environment, const std::string& op, nb::callable rule) {
  const auto registry = std::make_shared<Registry>(*environment.registry);
  registry->SetGradient(
      op, [held = Share(std::move(rule))](const Backward& g) { return ApplyRule(held.get(), g); });
  environment.registry = registry;
}

}  // namespace

void BindOperators(nb::module_& module) {
  nb::class_<TrainingStep>(module, "Evaluator")
      .def(nb::new_([](const nb::bytes& model, const Environment& environment) {
        return TrainingStep::Load(Contents(model), {}, environment);
      }))
      .def("run", Evaluate);
  nb::class_<RuleBuilder>(module, "RuleBuilder")
      .def("emit", &RuleBuilder::Emit)
      .def("constant", &RuleBuilder::Constant)
      .def("type_of", [](const RuleBuilder& self, ValueId id) {
        return static_cast<int>(self.Get(id).dtype());
      });
  module.def("register_gradient", RegisterGradient);
}

}  // namespace ortt::python
