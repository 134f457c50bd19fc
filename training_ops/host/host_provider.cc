#include "training_ops/host/host_provider.h"

#include <algorithm>

#include "training_ops/host/host_callbacks.h"

namespace ortt {
namespace {

// Checks the results of a forward or backward call, since later kernels trust the declared types.
class HostCall {
 public:
  explicit HostCall(const Node& node)
      : name_(node.attributes.Get<std::string>("func_name")),
        types_(node.attributes.Get<Dims>("output_tensor_types")) {}

  HostCallbacks& CallbacksOf(const RunOptions& options) const {
    if (options.callbacks) return *options.callbacks;
    Fail<ErrorKind::kUnsupported>("{} needs a Python interpreter, and this run has none", name_);
  }

  void Check(std::span<const Tensor> results, bool may_be_absent) const {
    ORTT_CHECK(results.size() == types_.size(), "{} gave {} tensors instead of {}", name_,
               results.size(), types_.size());
    for (size_t index = 0; index < results.size(); ++index) {
      const DType expected = DTypeFromOnnx(types_[index]);
      ORTT_CHECK(results[index] ? results[index].dtype() == expected : may_be_absent,
                 "result {} of {} must be a {} tensor", index, name_, Name(expected));
    }
  }

 private:
  std::string name_;
  Dims types_;
};

DynamicKernel PrepareForward(const Node& node) {
  return [call = HostCall(node), id = node.attributes.Get<int64_t>("call_id")](
             std::span<const Tensor> inputs, const RunOptions& options) {
    Tensors results = call.CallbacksOf(options).Forward(id, inputs);
    call.Check(std::span(results).subspan(1), /*may_be_absent=*/false);
    return results;
  };
}

DynamicKernel PrepareBackward(const Node& node) {
  return [call = HostCall(node), count = node.outputs.size()](std::span<const Tensor> inputs,
                                                              const RunOptions& options) {
    const auto gradients = inputs.subspan(1);
    if (std::ranges::none_of(gradients, [](const Tensor& t) { return !!t; })) return Tensors(count);
    Tensors results = call.CallbacksOf(options).Backward(inputs[0], gradients);
    call.Check(results, /*may_be_absent=*/true);
    return results;
  };
}

class HostProvider final : public Provider {
 public:
  std::string_view name() const override { return "host"; }

  bool Knows(const std::string& op) const override {
    return op == "ortt::PythonOp" || op == "ortt::ATen" || op == "ortt::PythonOpGrad";
  }

  DynamicKernel PrepareDynamic(const Node& node, const Toolchain&) const override {
    return node.op == "ortt::PythonOpGrad" ? PrepareBackward(node) : PrepareForward(node);
  }

  const Device* device() const override { return nullptr; }
};

}  // namespace

std::shared_ptr<const Provider> MakeHostProvider() { return std::make_shared<HostProvider>(); }

}  // namespace ortt
