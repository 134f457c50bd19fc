#include "training_ops/cpu/control_flow.h"

#include <algorithm>

#include "core/runtime/program.h"
#include "training_ops/definitions/iteration.h"

namespace ortt::cpu {
namespace {

using Inputs = std::span<const Tensor>;

bool IsTrue(const Tensor& condition) {
  ORTT_CHECK(condition && condition.dtype() == DType::kBool, "the condition must be a bool");
  return condition.ToScalar() != 0;
}

// The part of a sequence that one iteration reads or writes.
Tensor StepOf(const Tensor& sequence, Iteration::Way way, int64_t step) {
  Layout layout = sequence.layout();
  const int64_t axis = NormalizeAxis(way.axis, layout.rank());
  const int64_t index = way.is_reversed ? layout.shape[axis] - 1 - step : step;
  const int64_t offset = index * layout.strides[axis];
  layout.shape.erase(layout.shape.begin() + axis);
  layout.strides.erase(layout.strides.begin() + axis);
  return sequence.Viewed({layout, offset});
}

class Looper {
 public:
  Looper(Iteration iteration, std::shared_ptr<const Program> body, const Device& device)
      : it_(std::move(iteration)), body_(std::move(body)), device_(&device) {}

  Tensors operator()(Inputs inputs, const RunOptions& options) const {
    const bool is_loop = it_.first_state > 0;
    const int64_t steps = is_loop ? MostSteps(inputs[0]) : SequenceLength(inputs);
    Tensors arguments(inputs.begin(), inputs.end());
    if (is_loop && !arguments[1]) arguments[1] = Tensor::Scalar(DType::kBool, 1);
    std::vector<Tensors> written(it_.writes.size());
    for (int64_t step = 0; step < steps && (!is_loop || IsTrue(arguments[1])); ++step) {
      if (is_loop) arguments[0] = Tensor::Integer(step);
      for (int64_t i = it_.first_sequence; i < it_.first_captured; ++i) {
        arguments[i] = StepOf(inputs[i], it_.reads[i - it_.first_sequence], step);
      }
      const Tensors results = body_->Run(arguments, options);
      const int64_t kept = it_.first_result + it_.states();
      std::copy_n(results.begin(), kept, arguments.begin() + it_.first_sequence - kept);
      for (size_t i = 0; i < written.size(); ++i) written[i].push_back(results[kept + i]);
    }
    Tensors outputs(arguments.begin() + it_.first_state, arguments.begin() + it_.first_sequence);
    for (size_t i = 0; i < written.size(); ++i) outputs.push_back(Stacked(written[i], i));
    return outputs;
  }

 private:
  static int64_t MostSteps(const Tensor& count) {
    if (!count) return INT64_MAX;
    ORTT_CHECK(count.count() == 1, "the trip count must be a scalar");
    return count.ToIntegers()[0];
  }

  int64_t SequenceLength(Inputs inputs) const {
    Dims lengths;
    for (const Iteration::Way& way : it_.reads) {
      const Tensor& sequence = inputs[it_.first_sequence + lengths.size()];
      ORTT_CHECK(sequence, "a sequence is absent");
      lengths.push_back(sequence.shape()[NormalizeAxis(way.axis, sequence.layout().rank())]);
    }
    ORTT_CHECK(lengths == Dims(lengths.size(), lengths[0]), "the sequences have the lengths {}",
               ToString(lengths));
    return lengths[0];
  }

  // With no steps, only the body's declaration can say what shape one would have had.
  Tensor Stacked(const Tensors& steps, size_t index) const {
    const ValueInfo& info =
        it_.body->values[it_.body->outputs[it_.first_result + it_.states() + index]];
    for (const Tensor& step : steps) {
      ORTT_CHECK(step, "the output '{}' is absent", info.name);
      ORTT_CHECK(step.shape() == steps[0].shape(),
                 "a value that is collected over the iterations changes its shape from {} to {}",
                 ToString(steps[0].shape()), ToString(step.shape()));
    }
    Dims shape = steps.empty() ? Dims() : steps[0].shape();
    const Iteration::Way way = it_.writes[index];
    if (steps.empty() && !info.declared_shape) return Tensor::Empty(info.dtype, {0});
    for (size_t axis = 0; steps.empty() && axis < info.declared_shape->size(); ++axis) {
      const int64_t* size = std::get_if<int64_t>(&(*info.declared_shape)[axis]);
      shape.push_back(size ? *size : 0);
    }
    shape.insert(shape.begin() + NormalizeAxis(way.axis, std::ssize(shape) + 1), std::ssize(steps));
    const Layout layout = Layout::RowMajor(info.dtype, shape);
    if (layout.count() == 0) return Tensor::Empty(info.dtype, shape);
    Tensor all(layout, device_->allocator().Allocate(layout.bytes()), device_->memory());
    const Kernel copy = device_->PrepareCopy(steps[0].layout(), StepOf(all, way, 0).layout(), 1);
    for (int64_t step = 0; step < std::ssize(steps); ++step) {
      const Tensor source = steps[step].In(all.memory());
      void* from = source.storage().get();
      void* to = StepOf(all, way, step).storage().get();
      copy({&from, &to});
    }
    return all;
  }

  Iteration it_;
  std::shared_ptr<const Program> body_;
  const Device* device_;
};

}  // namespace

DynamicKernel PrepareControlFlow(const Node& node, const Toolchain& toolchain) {
  const auto compile = [&](const char* name) {
    const Graph& body = *node.attributes.Get<Subgraph>(name);
    const std::vector ownership(body.outputs.size(), Ownership::kOwned);
    return std::make_shared<const Program>(body, ownership, toolchain);
  };
  if (node.op != "If") {
    return Looper({node.op, node.attributes, std::ssize(node.inputs), std::ssize(node.outputs)},
                  compile("body"), *PlanningProvider(toolchain.providers).device());
  }
  return [yes = compile("then_branch"), no = compile("else_branch")](Inputs inputs,
                                                                     const RunOptions& options) {
    return (IsTrue(inputs[0]) ? yes : no)->Run({inputs.begin() + 1, inputs.end()}, options);
  };
}

}  // namespace ortt::cpu
