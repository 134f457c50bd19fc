// The extension module onnxruntime_training._C.
#include <nanobind/nanobind.h>

#include <set>

#include "api/budgeted_program.h"
#include "core/graph/onnx_io.h"
#include "core/passes/normalize.h"
#include "core/training/network.h"
#include "onnx_schemas/schemas.h"
#include "python/conversions.h"
#include "python/devices.h"
#include "python/interpreter.h"
#include "python/interrupts.h"
#include "python/operators.h"
#include "python/training.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ortt::python {
namespace {

// A forward run's sizes, by slot. There are many, all tiny, so they do not become Python objects.
// Nor do the tensors that are saved on a device which torch does not know.
struct Sizes {
  std::map<int, Tensor> by_slot;
};

Tensors Run(const Program& program, Tensors inputs, nb::handle host, Crossing& crossing,
            int threads, Profile* profile) {
  PythonInterpreter interpreter(host, crossing);
  const WithoutGil no_gil;
  return program.Run(std::move(inputs), {threads, &interpreter, profile});
}

class BoundProgram {
 public:
  BoundProgram(BudgetedProgram::Form program, const Environment& environment)
      : form_(std::move(program)),
        program_(*form_),
        environment_(environment),
        crossing_(environment) {
    const TrainingGraphs& graphs = program_.graphs();
    const bool is_foreign = environment.memory() && !environment.callers_device;
    for (const BackwardStage& stage : graphs.stages) {
      for (size_t index = 0; index < stage.saved.size(); ++index) {
        const ValueInfo& info =
            stage.graph.values[stage.graph.inputs[stage.results.size() + index]];
        const bool stays = info.holds_sizes || (is_foreign && info.dtype != DType::kOpaque);
        if (stays && stage.saved[index] >= first_link()) size_slots_.insert(stage.saved[index]);
      }
    }
  }

  BoundProgram(const BoundProgram&) = delete;
  BoundProgram& operator=(const BoundProgram&) = delete;
  ~BoundProgram() {
    environment_.allocator->Trim();
    if (environment_.memory()) environment_.memory()->Trim();
  }

  const TrainingGraphs& graphs() const { return program_.graphs(); }

  // For each output: a capsule, a host node's context, or None if it is among the sizes.
  nb::tuple Forward(nb::handle capsules, nb::handle host, int threads, Profile* profile) const {
    Crossing crossing = crossing_;
    Tensors outputs =
        Run(program_.forward(), crossing.TakeAll(capsules), host, crossing, threads, profile);
    Sizes sizes;
    nb::list results;
    int slot = static_cast<int>(graphs().forward.inputs.size());
    for (Tensor& output : outputs) {
      if (size_slots_.contains(slot)) sizes.by_slot[slot] = std::exchange(output, {});
      if (output && output.dtype() == DType::kOpaque) {
        results.append(Unwrap(output));
      } else {
        results.append(IsLink(slot) ? Crossing().Give(output) : crossing.Give(output));
      }
      ++slot;
    }
    handed_copies_[-1] = crossing.copies();
    return nb::make_tuple(results, std::move(sizes));
  }

  // `saved` and `contexts` follow the stage's tensor and context slots.
  nb::list Backward(size_t index, nb::handle gradients, const nb::list& saved,
                    const nb::list& contexts, const Sizes& sizes, int threads,
                    Profile* profile) const {
    Crossing crossing = crossing_;
    Tensors inputs = crossing.TakeAll(gradients);
    size_t next_tensor = 0;
    size_t next_context = 0;
    for (const int slot : graphs().stages.at(index).saved) {
      if (size_slots_.contains(slot)) {
        inputs.push_back(sizes.by_slot.at(slot));
      } else {
        inputs.push_back(IsContext(slot) ? Wrap(contexts[next_context++])
                                         : crossing.Take(saved[next_tensor++]));
      }
    }
    nb::list results = crossing.GiveAll(
        Run(program_.backward(index), std::move(inputs), nb::none(), crossing, threads, profile));
    handed_copies_[static_cast<int>(index)] = crossing.copies();
    return results;
  }

  nb::list Stages() const {
    nb::list stages;
    for (const BackwardStage& stage : graphs().stages) {
      std::vector<int> tensors, contexts;
      for (const int slot : stage.saved) {
        if (!size_slots_.contains(slot)) (IsContext(slot) ? contexts : tensors).push_back(slot);
      }
      stages.append(nb::make_tuple(stage.results, stage.sources, tensors, contexts));
    }
    return stages;
  }

  std::map<std::string, int> NodesByProvider() const {
    std::map<std::string, int> counts = program_.forward().nodes_by_provider();
    for (size_t stage = 0; stage < graphs().stages.size(); ++stage) {
      for (const auto& [name, count] : program_.backward(stage).nodes_by_provider())
        counts[name] += count;
    }
    return counts;
  }

  // Between the host and the device, in the latest run of each graph.
  size_t Copies() const {
    size_t count = program_.forward().placement().copies.size();
    for (size_t stage = 0; stage < graphs().stages.size(); ++stage)
      count += program_.backward(stage).placement().copies.size();
    for (const auto& [stage, copies] : handed_copies_) count += copies;
    return count;
  }

 private:
  int first_link() const {
    return static_cast<int>(graphs().forward.inputs.size()) + graphs().output_count;
  }

  // Such an output is a shape, which Python reads.
  bool IsLink(int slot) const {
    return slot >= first_link() && slot < first_link() + std::ssize(graphs().link_types);
  }

  bool IsContext(int slot) const {
    const Graph& forward = graphs().forward;
    const int64_t output = slot - std::ssize(forward.inputs);
    return output >= 0 && forward.values[forward.outputs[output]].dtype == DType::kOpaque;
  }

  BudgetedProgram::Form form_;
  const TrainingProgram& program_;
  Environment environment_;
  Crossing crossing_;
  std::set<int> size_slots_;
  mutable std::map<int, int> handed_copies_;  // By stage, or -1 for forward. The GIL guards it.
};

// Gives the same Python object for each form of a program, every time.
class BoundBudget {
 public:
  BoundBudget(const nb::bytes& model, const Names& wrt, const Environment& environment,
              int64_t bytes)
      : environment_(environment) {
    Graph graph = Normalize(LoadOnnx(Contents(model)), *environment.registry);
    ValueIds leaves = FindValues(graph, graph.inputs, wrt, "input");
    program_.emplace(std::move(graph), std::move(leaves), environment, bytes);
  }

  nb::object Fit(nb::handle capsules, int threads) {
    const BudgetedProgram::Form form = Ask(&BudgetedProgram::For, capsules, threads);
    nb::object& bound = forms_[form.get()];
    if (!bound)
      bound = nb::cast(new BoundProgram(form, environment_), nb::rv_policy::take_ownership);
    return bound;
  }

  int64_t Least(nb::handle capsules, int threads) const {
    return Ask(&BudgetedProgram::LeastFor, capsules, threads);
  }

 private:
  // A search holds a lock while it plans, and planning may need the GIL for torch's allocator.
  template <typename Result>
  Result Ask(Result (BudgetedProgram::*method)(const Tensors&, int) const, nb::handle capsules,
             int threads) const {
    const Tensors inputs = Crossing(environment_).TakeAll(capsules);
    const nb::gil_scoped_release no_gil;
    return (*program_.*method)(inputs, threads);
  }

  Environment environment_;
  std::optional<BudgetedProgram> program_;
  std::map<const TrainingProgram*, nb::object> forms_;
};

void BindErrors(nb::module_& module) {
  PyObject* const unsupported = PyErr_NewException("onnxruntime_training._C.UnsupportedError",
                                                   PyExc_NotImplementedError, nullptr);
  module.attr("UnsupportedError") = nb::handle(unsupported);
  const auto translate = [](const std::exception_ptr& thrown, void* unsupported_type) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      PyObject* type = PyExc_RuntimeError;
      if (error.kind() == ErrorKind::kOutOfRange) type = PyExc_IndexError;
      if (error.kind() == ErrorKind::kUnsupported) type = static_cast<PyObject*>(unsupported_type);
      // Names from a model need not be UTF-8.
      const std::string_view text = error.what();
      PyErr_SetObject(type, nb::steal<nb::object>(
                                PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"))
                                .ptr());
    }
  };
  nb::register_exception_translator(translate, unsupported);
}

void BindEnvironment(nb::module_& module) {
  nb::class_<Environment> environment(module, "Environment");
  BindDevices(module, environment);
  environment.def("__init__", [](Environment* self) { new (self) Environment(MakeEnvironment()); })
      .def("gradient_rules",
           [](const Environment& self) {
             std::set<std::string> names;
             for (const auto& [name, def] : self.registry->ops()) {
               if (def.gradient) names.insert(name);
             }
             return names;
           })
      .def("differentiate",
           [](const Environment& self, const nb::bytes& model, const std::vector<std::string>& wrt,
              const std::optional<std::vector<std::string>>& outputs, bool portable) {
             return AsBytes(
                 SaveOnnx(Differentiate(LoadOnnx(Contents(model)), wrt, outputs, self, portable)));
           });
  module.attr("OPSET") = kOnnxOpset;
  module.attr("DOMAIN") = std::string(kDomain);
}

// `annotate(operator, description)` opens a range in another profiler, and returns what closes it.
Profile::Annotate Annotating(const nb::object& annotate) {
  if (annotate.is_none()) return nullptr;
  return [annotate](const StepLabel& label) {
    const nb::gil_scoped_acquire gil;
    PyObject* const close = annotate(label.op, label.description).release().ptr();
    return std::shared_ptr<void>(close, [](PyObject* closing) {
      const nb::gil_scoped_acquire again;
      const nb::object owner = nb::steal(closing);
      if (!nb::steal(PyObject_CallNoArgs(closing)).is_valid()) PyErr_WriteUnraisable(closing);
    });
  };
}

void BindProfile(nb::module_& module) {
  nb::class_<Profile>(module, "Profile")
      .def(
          "__init__",
          [](Profile* self, const nb::object& annotate, bool is_timed) {
            new (self) Profile(Annotating(annotate), is_timed);
          },
          "annotate"_a = nb::none(), "is_timed"_a = true)
      .def("events", [](const Profile& self) {
        nb::list events;
        for (const auto& [label, seconds, start] : self.events())
          events.append(nb::make_tuple(label.op, label.description, seconds, start));
        return events;
      });
}

void BindProgram(nb::module_& module) {
  const nb::class_<Sizes> sizes(module, "Sizes");
  nb::class_<BoundBudget>(module, "Budget")
      .def(nb::init<const nb::bytes&, const Names&, const Environment&, int64_t>())
      .def("fit", &BoundBudget::Fit)
      .def("least", &BoundBudget::Least);
  nb::class_<BoundProgram>(module, "Program")
      .def("__init__",
           [](BoundProgram* self, const nb::bytes& model, const Names& wrt,
              const Environment& environment) {
             new (self) BoundProgram(
                 std::make_shared<TrainingProgram>(Contents(model), wrt, environment), environment);
           })
      .def("forward", &BoundProgram::Forward, "inputs"_a, "host"_a.none(), "threads"_a,
           "profile"_a.none())
      .def("backward", &BoundProgram::Backward, "stage"_a, "gradients"_a, "saved"_a, "contexts"_a,
           "sizes"_a, "threads"_a, "profile"_a.none())
      .def("stages", &BoundProgram::Stages)
      .def("nodes_by_provider", &BoundProgram::NodesByProvider)
      .def("copies", &BoundProgram::Copies)
      .def("link_types",
           [](const BoundProgram& self) {
             std::vector<int> types;
             for (const DType dtype : self.graphs().link_types)
               types.push_back(static_cast<int>(dtype));
             return types;
           })
      .def("joined_stage",
           [](const BoundProgram& self, size_t stage, const Environment& environment) {
             return AsBytes(SaveOnnx(JoinWithForward(self.graphs(), stage, *environment.registry)));
           })
      .def("graphs", [](const BoundProgram& self) {
        nb::list models;
        models.append(AsBytes(SaveOnnx(self.graphs().forward)));
        for (const BackwardStage& stage : self.graphs().stages)
          models.append(AsBytes(SaveOnnx(stage.graph)));
        return models;
      });
}

}  // namespace
}  // namespace ortt::python

NB_MODULE(_C, module) {          // NOLINT
  nb::set_leak_warnings(false);  // A module's global may well outlive the interpreter's clean-up.
  ortt::python::BindErrors(module);
  ortt::python::BindEnvironment(module);
  ortt::python::BindProfile(module);
  ortt::python::BindProgram(module);
  ortt::python::BindOperators(module);
  ortt::python::BindTraining(module);
}
