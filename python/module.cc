// The extension module onnxruntime_training._C.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <set>

#include "api/budgeted_program.h"
#include "core/graph/onnx_io.h"
#include "core/passes/normalize.h"
#include "core/training/network.h"
#include "onnx_schemas/schemas.h"
#include "python/devices.h"
#include "python/interpreter.h"
#include "python/interrupts.h"
#include "python/operators.h"
#include "python/training.h"

namespace py = pybind11;

namespace ortt::python {
namespace {

// A forward run's sizes, by slot. There are many, all tiny, so they do not become Python objects.
// Nor do the tensors that are saved on a device which torch does not know.
struct Sizes {
  std::map<int, Tensor> by_slot;
};

Tensors Run(const Program& program, Tensors inputs, py::handle host, Crossing& crossing,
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
  py::tuple Forward(py::handle capsules, py::handle host, int threads, Profile* profile) const {
    Crossing crossing = crossing_;
    Tensors outputs =
        Run(program_.forward(), crossing.TakeAll(capsules), host, crossing, threads, profile);
    Sizes sizes;
    py::list results;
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
    return py::make_tuple(results, std::move(sizes));
  }

  // `saved` and `contexts` follow the stage's tensor and context slots.
  py::list Backward(size_t index, py::handle gradients, const py::list& saved,
                    const py::list& contexts, const Sizes& sizes, int threads,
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
    py::list results = crossing.GiveAll(
        Run(program_.backward(index), std::move(inputs), py::none(), crossing, threads, profile));
    handed_copies_[static_cast<int>(index)] = crossing.copies();
    return results;
  }

  py::list Stages() const {
    py::list stages;
    for (const BackwardStage& stage : graphs().stages) {
      std::vector<int> tensors, contexts;
      for (const int slot : stage.saved) {
        if (!size_slots_.contains(slot)) (IsContext(slot) ? contexts : tensors).push_back(slot);
      }
      stages.append(py::make_tuple(stage.results, stage.sources, tensors, contexts));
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
  BoundBudget(const py::bytes& model, const Names& wrt, const Environment& environment,
              int64_t bytes)
      : environment_(environment) {
    Graph graph = Normalize(LoadOnnx(model), *environment.registry);
    ValueIds leaves = FindValues(graph, graph.inputs, wrt, "input");
    program_.emplace(std::move(graph), std::move(leaves), environment, bytes);
  }

  py::object Fit(py::handle capsules, int threads) {
    const BudgetedProgram::Form form =
        program_->For(Crossing(environment_).TakeAll(capsules), threads);
    py::object& bound = forms_[form.get()];
    if (!bound) bound = py::cast(std::make_unique<BoundProgram>(form, environment_));
    return bound;
  }

  int64_t Least(py::handle capsules, int threads) const {
    return program_->LeastFor(Crossing(environment_).TakeAll(capsules), threads);
  }

 private:
  Environment environment_;
  std::optional<BudgetedProgram> program_;
  std::map<const TrainingProgram*, py::object> forms_;
};

void BindErrors(py::module_& module) {
  const py::handle unsupported =
      py::exception<void>(module, "UnsupportedError", PyExc_NotImplementedError).release();
  static PyObject* const kUnsupported = unsupported.ptr();
  py::register_local_exception_translator([](std::exception_ptr thrown) {  // NOLINT(performance-*)
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const Error& error) {
      PyObject* type = PyExc_RuntimeError;
      if (error.kind() == ErrorKind::kOutOfRange) type = PyExc_IndexError;
      if (error.kind() == ErrorKind::kUnsupported) type = kUnsupported;
      // Names from a model need not be UTF-8.
      const std::string_view text = error.what();
      PyErr_SetObject(type, py::reinterpret_steal<py::object>(
                                PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"))
                                .ptr());
    }
  });
}

void BindEnvironment(py::module_& module) {
  py::class_<Environment> environment(module, "Environment");
  BindDevices(module, environment);
  environment.def(py::init(&MakeEnvironment))
      .def("gradient_rules",
           [](const Environment& self) {
             std::set<std::string> names;
             for (const auto& [name, def] : self.registry->ops()) {
               if (def.gradient) names.insert(name);
             }
             return names;
           })
      .def("differentiate", [](const Environment& self, const py::bytes& model,
                               const std::vector<std::string>& wrt,
                               const std::optional<std::vector<std::string>>& outputs,
                               bool portable) {
        return py::bytes(SaveOnnx(Differentiate(LoadOnnx(model), wrt, outputs, self, portable)));
      });
  module.attr("OPSET") = kOnnxOpset;
  module.attr("DOMAIN") = kDomain;
}

void BindProgram(py::module_& module) {
  const py::class_<Sizes> sizes(module, "Sizes");
  py::class_<Profile>(module, "Profile").def(py::init()).def("events", [](const Profile& self) {
    py::list events;
    for (const auto& [label, seconds, start] : self.events())
      events.append(py::make_tuple(label.op, label.description, seconds, start));
    return events;
  });
  py::class_<BoundBudget>(module, "Budget")
      .def(py::init<const py::bytes&, const Names&, const Environment&, int64_t>())
      .def("fit", &BoundBudget::Fit)
      .def("least", &BoundBudget::Least);
  py::class_<BoundProgram>(module, "Program")
      .def(py::init([](const py::bytes& model, const Names& wrt, const Environment& environment) {
        return std::make_unique<BoundProgram>(
            std::make_shared<TrainingProgram>(model, wrt, environment), environment);
      }))
      .def("forward", &BoundProgram::Forward)
      .def("backward", &BoundProgram::Backward)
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
             return py::bytes(
                 SaveOnnx(JoinWithForward(self.graphs(), stage, *environment.registry)));
           })
      .def("graphs", [](const BoundProgram& self) {
        py::list models;
        models.append(py::bytes(SaveOnnx(self.graphs().forward)));
        for (const BackwardStage& stage : self.graphs().stages)
          models.append(py::bytes(SaveOnnx(stage.graph)));
        return models;
      });
}

}  // namespace
}  // namespace ortt::python

PYBIND11_MODULE(_C, module) {  // NOLINT
  ortt::python::BindErrors(module);
  ortt::python::BindEnvironment(module);
  ortt::python::BindProgram(module);
  ortt::python::BindOperators(module);
  ortt::python::BindTraining(module);
}
