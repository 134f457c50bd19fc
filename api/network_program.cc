#include "api/network_program.h"

#include <algorithm>
#include <bit>

namespace ortt {
namespace {

BudgetedProgram MakeBudgeted(Network& network, const Names& wrt, const Environment& environment,
                             int64_t budget) {
  Graph graph = network.graph;
  network.graph.nodes.clear();
  const ValueIds leaves = FindValues(graph, graph.inputs, wrt, "input");
  BindSeeds(graph, *environment.registry);
  return {std::move(graph), leaves, environment, budget};
}

void CheckDeclaredShape(const Tensor& tensor, const std::vector<DeclaredSize>& declared) {
  bool fits = tensor.shape().size() == declared.size();
  for (size_t axis = 0; fits && axis < declared.size(); ++axis) {
    const int64_t* fixed = std::get_if<int64_t>(&declared[axis]);
    fits =
        !fixed || *fixed <= 0 || *fixed == tensor.shape()[axis];  // Some exporters write 0 or -1.
  }
  ORTT_CHECK(fits, "the model takes the shape {}, not {}", ToString(declared),
             ToString(tensor.shape()));
}

Tensor Bind(const ValueInfo& input, const NamedTensors& given) {
  const auto entry = given.find(input.name);
  ORTT_CHECK(entry != given.end(), "the input '{}' is missing", input.name);
  try {
    if (input.declared_shape) CheckDeclaredShape(entry->second, *input.declared_shape);
    return Converted(entry->second, input.dtype);
  } catch (const Error& error) {
    throw error.At(Format("the input '{}'", input.name));
  }
}

// Leaves out the absent ones.
NamedTensors Named(const Names& names, std::span<const Tensor> tensors) {
  NamedTensors named;
  for (size_t index = 0; index < names.size(); ++index) {
    if (tensors[index]) named[names[index]] = tensors[index];
  }
  return named;
}

std::shared_ptr<Program> MakeSum(DType dtype, const Environment& environment) {
  Graph graph;
  Builder builder(*environment.registry, graph);
  graph.inputs = {graph.AddValue({"total", dtype}), graph.AddValue({"term", dtype})};
  graph.outputs = {Op("Add", {builder.Get(0), builder.Get(1)}).id()};
  return std::make_shared<Program>(graph, std::vector{Ownership::kOwned}, environment.registry,
                                   environment.providers);
}

}  // namespace

NetworkProgram::NetworkProgram(Network network, const Names& wrt, const Environment& environment,
                               const HostFunctions& functions, int threads, int64_t memory_budget)
    : network_(std::move(network)),
      interpreter_(MakeInterpreter(network_.graph, functions)),
      program_(MakeBudgeted(network_, wrt, environment, memory_budget)),
      options_{ThreadsOrDefault(threads), interpreter_.get()},
      environment_(environment) {}

NetworkProgram::Pass NetworkProgram::Forward(const NamedTensors& data, const NamedTensors& weights,
                                             int64_t seed) const {
  const Graph& graph = network_.graph;
  FindValues(graph, network_.data(), KeysOf(data), "input");
  Tensors slots;
  for (const ValueId value : network_.data()) slots.push_back(Bind(graph.values[value], data));
  for (const std::string& name : network_.weights) slots.push_back(weights.at(name));
  slots.push_back(Tensor::Integer(seed));
  BudgetedProgram::Form form = program_.For(slots, options_.threads);
  if (DeviceMemory* const memory = environment_.memory()) {
    for (const int slot : form->ReadTwice(slots)) slots[slot] = slots[slot].In(memory);
  }
  for (Tensor& output : form->forward().Run(slots, options_)) slots.push_back(std::move(output));
  return {std::move(form), std::move(slots)};
}

NamedTensors NetworkProgram::Inputs(const Pass& pass) const {
  return Named(NamesOf(network_.graph, network_.graph.inputs), pass.slots);
}

NamedTensors NetworkProgram::Outputs(const Pass& pass) const {
  return Named(NamesOf(network_.graph, network_.outputs()),
               std::span(pass.slots).subspan(first_output()));
}

NamedTensors NetworkProgram::Updates(const Pass& pass) const {
  return Named(network_.updates,
               std::span(pass.slots).subspan(first_output() + network_.outputs().size()));
}

NamedTensors NetworkProgram::Backward(Pass pass, const NamedTensors& output_gradients) const {
  const Graph& graph = network_.graph;
  Tensors gradients(pass.slots.size());
  for (const auto& [name, gradient] : output_gradients) {
    const ValueId value = FindValue(graph, network_.outputs(), name, "output");
    const size_t slot =
        first_output() +
        (std::find(graph.outputs.begin(), graph.outputs.end(), value) - graph.outputs.begin());
    ORTT_CHECK(IsFloat(pass.slots[slot].dtype()), "the output '{}' is not a float", name);
    ORTT_CHECK(gradient.shape() == pass.slots[slot].shape(),
               "the gradient of '{}' must have the shape {}, not {}", name,
               ToString(pass.slots[slot].shape()), ToString(gradient.shape()));
    gradients[slot] = Converted(gradient, pass.slots[slot].dtype());
  }

  const std::vector<BackwardStage>& stages = pass.form->graphs().stages;
  std::vector<Tensors> saved(stages.size());
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    for (const int slot : stages[stage].saved) saved[stage].push_back(pass.slots[slot]);
  }
  pass.slots.clear();
  for (size_t stage = stages.size(); stage-- > 0;) {
    Tensors inputs;
    for (const int slot : stages[stage].results)
      inputs.push_back(std::exchange(gradients[slot], {}));
    if (std::count(inputs.begin(), inputs.end(), Tensor()) == std::ssize(inputs)) continue;
    std::move(saved[stage].begin(), saved[stage].end(), std::back_inserter(inputs));
    Tensors terms = pass.form->backward(stage).Run(std::move(inputs), options_);
    for (size_t index = 0; index < terms.size(); ++index) {
      Tensor& total = gradients[stages[stage].sources[index]];
      if (total && terms[index]) {
        const auto sum =
            sums_.GetOrMake(total.dtype(), [&] { return MakeSum(total.dtype(), environment_); });
        total = sum->Run({total, terms[index]}, options_)[0];
      } else if (!total) {
        total = std::move(terms[index]);
      }
    }
  }

  return Named(NamesOf(graph, graph.inputs), gradients);
}

// Two rounds of multiplying and rotating spread nearby arguments far apart.
int64_t SeedOf(uint64_t seed, uint64_t draw) {
  constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
  return static_cast<int64_t>((std::rotl(seed * kGolden, 32) + draw) * kGolden);
}

NamedTensors WithZeros(NamedTensors gradients, const Names& wrt, const NamedTensors& primals) {
  for (const std::string& name : wrt) {
    if (gradients.contains(name)) continue;
    gradients[name] = ZerosOf(primals.at(name).dtype(), primals.at(name).shape());
  }
  return gradients;
}

}  // namespace ortt
