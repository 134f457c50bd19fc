// Binds the Trainer, Adam, the on-device API and the operators' schemas.
#include "api/access.h"
#include "api/losses.h"
#include "api/optimizer.h"
#include "core/graph/catalog.h"
#include "models/export.h"
#include "ortt/on_device.h"
#include "python/bindings.h"
#include "python/conversions.h"
#include "python/dlpack.h"
#include "python/interrupts.h"

namespace nb = nanobind;

namespace ortt::python {
namespace {

using NoGil = nb::call_guard<WithoutGil>;

v1::TensorMap FromArrays(const nb::dict& arrays) {
  v1::TensorMap tensors;
  for (const auto [name, array] : arrays)
    tensors[Converted<std::string>(name, "a tensor's name")] = FromArray(array);
  return tensors;
}

template <auto kMethod>
auto OnBatch(v1::Trainer& trainer, const nb::dict& arrays) {
  const v1::TensorMap batch = FromArrays(arrays);
  const WithoutGil no_gil;
  return (trainer.*kMethod)(batch);
}

template <auto kMethod>
auto OnInputs(v1::on_device::TrainingSession& session, const nb::list& arrays) {
  std::vector<v1::Tensor> inputs;
  for (const nb::handle array : arrays) inputs.push_back(FromArray(array));
  return (session.*kMethod)(inputs);
}

v1::Model Load(const nb::object& source, const Environment& environment) {
  Model model = nb::isinstance<nb::bytes>(source)
                    ? LoadOnnx(Contents(nb::borrow<nb::bytes>(source)))
                    : LoadOnnxFile(nb::cast<Path>(source));
  MakeHostCallbacks(model.graph, {});
  return v1::Access::Wrap(LoadedModel(std::move(model), environment));
}

// The Python class has checked the names of the choices.
v1::TrainerOptions OptionsOf(const nb::dict& given, const Environment& environment) {
  v1::TrainerOptions options;
  const auto read = [&]<typename T>(const char* key, T& field) {
    if constexpr (std::is_enum_v<T>) {
      field = static_cast<T>(nb::cast<int>(given[key]));
    } else if (!given[key].is_none()) {
      field = Converted<T>(given[key], key);
    }
  };
  if (nb::isinstance<nb::str>(given["loss"])) {
    options.loss = LossNamed(nb::cast<std::string>(given["loss"]));
  } else {
    options.loss = Load(given["loss"], environment);
  }
  if (nb::cast<std::string>(given["optimizer"]) == "sgd") {
    auto& sgd = options.optimizer.emplace<v1::Sgd>();
    read("momentum", sgd.momentum);
    read("weight_decay", sgd.weight_decay);
  } else {
    auto& adam = std::get<v1::AdamW>(options.optimizer);
    std::tie(adam.beta1, adam.beta2) =
        Converted<std::pair<double, double>>(given["betas"], "betas");
    read("epsilon", adam.epsilon);
    read("weight_decay", adam.weight_decay);
  }
  read("output", options.output);
  read("accumulation", options.accumulation);
  read("max_gradient_norm", options.max_gradient_norm);
  read("trainable", options.session.trainable);
  read("frozen", options.session.frozen);
  read("batch_norm", options.session.batch_norm);
  read("seed", options.session.seed);
  read("memory_budget", options.session.memory_budget);
  read("providers", options.session.providers);
  read("threads", options.session.threads);
  read("head", options.head);
  read("pooling", options.pooling);
  read("lora", options.lora);
  read("lora_targets", options.lora_targets);
  read("precision", options.precision);
  return options;
}

void BindTrainer(nb::module_& module) {
  using v1::Trainer;
  nb::class_<Trainer>(module, "Trainer")
      .def("__init__",
           [](Trainer* self, const nb::object& model, const nb::dict& options,
              const Environment& environment) {
             new (self) Trainer(Load(model, environment), OptionsOf(options, environment));
           })
      .def("inputs",
           [](const Trainer& self) {
             Names names;
             for (const v1::TensorInfo& input : self.inputs()) names.push_back(input.name);
             return names;
           })
      .def("trainable", &Trainer::trainable)
      .def("warnings", &Trainer::warnings)
      .def("step", OnBatch<&Trainer::Step>)
      .def("gradients", OnBatch<&Trainer::Gradients>)
      .def("evaluate",
           [](Trainer& self, const nb::dict& batch) {
             v1::Evaluation result = OnBatch<&Trainer::Evaluate>(self, batch);
             return std::pair(result.loss, std::move(result.outputs));
           })
      .def("predict", OnBatch<&Trainer::Predict>)
      .def("updates", &Trainer::step)
      .def("learning_rate", &Trainer::learning_rate)
      .def("set_schedule",
           [](Trainer& self, double rate, int64_t warmup, int decay, int64_t total) {
             self.SetSchedule({rate, warmup, static_cast<v1::Decay>(decay), total});
           })
      .def("weights", &Trainer::Weights)
      .def("set_weights", OnBatch<&Trainer::SetWeights>)
      .def("save", &Trainer::Save, NoGil())
      .def("load", &Trainer::Load, NoGil())
      .def("export_weights", &Trainer::ExportWeights, NoGil())
      .def(
          "export_model",
          [](const Trainer& self, const Path& path, bool merges) {
            self.ExportModel(path, merges ? v1::Adapters::kMerged : v1::Adapters::kBeside);
          },
          NoGil());
}

// These methods keep the GIL, since nothing else guards the state that the two classes share.
void BindOnDevice(nb::module_& module) {
  using State = v1::on_device::CheckpointState;
  using Session = v1::on_device::TrainingSession;
  nb::class_<State>(module, "CheckpointState")
      .def(nb::init<>())
      .def_static("load", &State::LoadCheckpoint)
      .def("save", &State::SaveCheckpoint)
      .def("add_parameter",
           [](State& self, const std::string& name, const std::optional<nb::object>& value,
              bool requires_grad) {
             self.AddParameter(name, FromArray(value.value_or(nb::none())), requires_grad);
           })
      .def("parameter_names", &State::ParameterNames)
      .def("requires_grad", &State::RequiresGrad)
      .def("parameter", &State::GetParameter)
      .def("update_parameter",
           [](State& self, const std::string& name, nb::handle value) {
             self.UpdateParameter(name, FromArray(value));
           })
      .def("gradient", &State::GetGradient)
      .def("add_property", &State::AddProperty)
      .def("property_names", &State::PropertyNames)
      .def("property", &State::GetProperty);
  nb::class_<Session>(module, "TrainingSession")
      .def("__init__",
           [](Session* self, const State& state, const Path& training,
              const std::optional<Path>& eval, int threads) {
             new (self) Session(state, training, eval.value_or(Path()), {}, threads);
           })
      .def_static("from_buffers",
                  [](const State& state, const nb::bytes& training, const nb::bytes& eval,
                     const nb::bytes& optimizer, int threads) {
                    return Session::FromBuffers(state, Contents(training), Contents(eval),
                                                Contents(optimizer), threads);
                  })
      .def("load_optimizer", &Session::LoadOptimizer)
      .def("input_names", &Session::InputNames)
      .def("output_names", &Session::OutputNames)
      .def("train_step", OnInputs<&Session::TrainStep>)
      .def("eval_step", OnInputs<&Session::EvalStep>)
      .def("input_gradient", &Session::GetInputGradient)
      .def("lazy_reset_grad", &Session::LazyResetGrad)
      .def("optimizer_step", &Session::OptimizerStep)
      .def("set_learning_rate", &Session::SetLearningRate)
      .def("learning_rate", &Session::GetLearningRate)
      .def("register_scheduler", &Session::RegisterLinearLRScheduler)
      .def("scheduler_step", &Session::SchedulerStep)
      .def("parameters_size", &Session::ParametersSize)
      .def("to_buffer", &Session::ToBuffer)
      .def("from_buffer",
           [](Session& self, nb::handle buffer, bool only_trainable) {
             self.FromBuffer(FromArray(buffer), only_trainable);
           })
      .def("export", &Session::ExportModelForInferencing);
  module.def("set_seed", &v1::on_device::SetSeed);
}

// AdamW on tensors that the caller owns. It updates them in place where it can.
class BoundAdam {
 public:
  BoundAdam(const nb::list& weights, double beta1, double beta2, double epsilon,
            double weight_decay, const std::string& decay, bool corrects_bias,
            const Environment& environment)
      : optimizer_({.method = v1::AdamW{beta1, beta2, epsilon, weight_decay},
                    .decay = decay,
                    .corrects_bias = corrects_bias,
                    .widens_moments = true},
                   Numbered(weights.size()), Crossing(environment).TakeAll(weights), environment),
        crossing_(environment) {}

  // Returns the new weights, means and mean squares, with None for each that was updated in place.
  nb::list Step(const nb::list& weights, const nb::list& gradients, const nb::list& means,
                const nb::list& squares, double rate, int64_t step, int threads) const {
    Crossing crossing = crossing_;
    const std::vector<Tensors> before = {crossing.TakeAll(weights), crossing.TakeAll(means),
                                         crossing.TakeAll(squares)};
    const Tensors slopes = crossing.TakeAll(gradients);
    Tensors new_weights = before[0];
    std::vector<Tensors> after = {before[1], before[2]};
    {
      const nb::gil_scoped_release no_gil;
      optimizer_.Update(new_weights, after, slopes, rate, step, {threads});
    }
    after.insert(after.begin(), std::move(new_weights));
    nb::list results;
    for (size_t part = 0; part < before.size(); ++part) {
      for (size_t index = 0; index < before[part].size(); ++index) {
        const Tensor& result = after[part][index];
        const bool is_in_place = result.storage() == before[part][index].storage();
        results.append(crossing.Give(is_in_place ? Tensor() : result));
      }
    }
    return results;
  }

 private:
  static Names Numbered(size_t count) {
    Names names;
    for (size_t index = 0; index < count; ++index) names.push_back(std::to_string(index));
    return names;
  }

  Optimizer optimizer_;
  Crossing crossing_;
};

nb::list Schemas() {
  nb::list schemas;
  for (const CatalogEntry& entry : Catalog()) {
    if (!entry.op.starts_with(kDomain)) continue;
    nb::list inputs, outputs, attributes;
    for (const auto& [ports, list] :
         {std::tie(entry.inputs, inputs), std::tie(entry.outputs, outputs)}) {
      for (const auto& [name, type, doc, arity] : ports)
        list.append(nb::make_tuple(name, type, doc, static_cast<int>(arity)));
    }
    for (const auto& [name, type, doc, required] : entry.attributes)
      attributes.append(nb::make_tuple(name, type, doc, required));
    schemas.append(nb::make_tuple(entry.op.substr(kDomain.size() + 2), entry.doc, inputs, outputs,
                                  attributes, entry.types));
  }
  return schemas;
}

}  // namespace

void BindTraining(nb::module_& module) {
  BindTrainer(module);
  BindOnDevice(module);
  nb::class_<BoundAdam>(module, "Adam")
      .def(nb::init<const nb::list&, double, double, double, double, const std::string&, bool,
                    const Environment&>())
      .def("step", &BoundAdam::Step);
  module.def("schemas", &Schemas);
  module.def("in_evaluation_mode",
             [](const nb::bytes& model) { return AsBytes(InEvaluationMode(Contents(model))); });
  module.def("write_model", [](const nb::bytes& model, const nb::dict& tensors, const Path& path) {
    NamedTensors weights;
    for (const auto [name, tensor] : tensors)
      weights[nb::cast<std::string>(name)] = Crossing().Take(tensor);
    SaveWithWeights(Contents(model), weights, path);
  });
}

}  // namespace ortt::python
