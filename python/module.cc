// The extension module onnxruntime_training._C.
#include <nanobind/nanobind.h>

#include <set>

#include "api/differentiate.h"
#include "core/runtime/profile.h"
#include "onnx_schemas/schemas.h"
#include "python/bindings.h"
#include "python/conversions.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ortt::python {
namespace {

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

// `annotate(operator, description)` opens a range in another profiler, and returns a function
// that closes it.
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

}  // namespace
}  // namespace ortt::python

NB_MODULE(_C, module) {          // NOLINT
  nb::set_leak_warnings(false);  // A module's global may well outlive the interpreter's clean-up.
  ortt::python::BindErrors(module);
  ortt::python::BindEnvironment(module);
  ortt::python::BindGuards(module);
  ortt::python::BindProfile(module);
  ortt::python::BindProgram(module);
  ortt::python::BindOperators(module);
  ortt::python::BindTraining(module);
}
