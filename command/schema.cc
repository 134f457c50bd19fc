// `ortt schema`: the operators' schemas, and what this runtime can do with each.
#include <strings.h>

#include <cstring>

#include "api/environment.h"
#include "command/commands.h"
#include "command/json.h"
#include "command/table.h"
#include "core/graph/catalog.h"
#include "training_ops/gpu/gpu_provider.h"

namespace ortt::command {
namespace {

using Port = CatalogEntry::Port;

bool HasFloat(const CatalogEntry& entry, const std::vector<Port>& ports) {
  return std::ranges::any_of(ports, [&](const Port& port) {
    const auto variable = entry.types.find(port.type);
    return Contains(variable == entry.types.end() ? Names{port.type} : variable->second,
                    "tensor(float)");
  });
}

// How a GPU provider runs the operator. The legend in AsMarkdown explains each answer.
const char* OnGpu(const OpDef& def, bool has_cpu_kernel) {
  if (def.dynamic) return def.body_defaults ? "composed" : "cpu";
  if (HasGpuKernel(def.name)) return "kernel";
  if (def.view) return "view";
  if (def.elementwise) return "fused";
  return has_cpu_kernel && (!def.lower || def.prefers_cpu) ? "cpu" : "composed";
}

struct Operator : CatalogEntry {
  Operator(CatalogEntry entry, const Environment& environment) : CatalogEntry(std::move(entry)) {
    const OpDef* def = environment.registry->Find(op);
    if (!def) return;
    for (const auto& provider : environment.providers) {
      if (provider->Knows(op)) providers.emplace_back(provider->name());
    }
    runs = !providers.empty() ? "kernel" : def->view ? "view" : "composed";
    gpu = OnGpu(*def, !providers.empty());
    if (def->gradient) {
      gradient = "rule";
    } else if (!HasFloat(*this, inputs) || !HasFloat(*this, outputs) || def->reads_shape_only) {
      gradient = "not needed";
    } else if (def->expand) {
      gradient = "composed";
    } else if (def->passes) {
      gradient = "stopped";
    }
  }

  std::string Versions() const {
    Names numbers;
    for (const int version : versions) numbers.push_back(std::to_string(version));
    return Joined(numbers, ", ");
  }

  std::string Runs() const { return providers.empty() ? runs : Joined(providers, ", "); }

  std::string runs = "no";
  std::string gpu = "no";
  std::string gradient = "no";
  Names providers;
};

const char* NameOf(Arity arity) {
  if (arity == Arity::kOne) return "required";
  return arity == Arity::kOptional ? "optional" : "variadic";
}

// Text as one line.
std::string Flat(const std::string& text) {
  std::string line;
  for (const char c : text) {
    const bool is_space = std::isspace(static_cast<uint8_t>(c)) != 0;
    if (!is_space || (!line.empty() && line.back() != ' ')) line += is_space ? ' ' : c;
  }
  return line;
}

std::vector<Names> Rows(const std::vector<Port>& ports) {
  std::vector<Names> rows;
  for (const Port& port : ports)
    rows.push_back({port.name, port.type, NameOf(port.arity), Flat(port.doc)});
  return rows;
}

std::vector<Names> Rows(const std::vector<CatalogEntry::Setting>& settings) {
  std::vector<Names> rows;
  for (const auto& [name, type, doc, required] : settings) {
    rows.push_back({name, type, required ? "required" : "optional", Flat(doc)});
  }
  return rows;
}

std::string AsText(const Operator& o) {
  std::vector<Names> types;
  for (const auto& [variable, allowed] : o.types)
    types.push_back({variable, Joined(allowed, ", ")});
  return Section(o.op + (o.is_deprecated ? " (deprecated)" : ""), {{"versions", o.Versions()},
                                                                   {"runs", o.Runs()},
                                                                   {"gpu", o.gpu},
                                                                   {"gradient", o.gradient}})
             .substr(1) +
         "\n" + o.doc.substr(std::min(o.doc.find_first_not_of('\n'), o.doc.size())) +
         (o.doc.ends_with('\n') ? "" : "\n") + Section("inputs", Rows(o.inputs)) +
         Section("outputs", Rows(o.outputs)) + Section("attributes", Rows(o.attributes)) +
         Section("types", types);
}

Json AsJson(const Operator& o) {
  const auto list = [](const std::vector<Names>& rows) {
    Json json = Json::array();
    for (const Names& row : rows)
      json.push_back({{"name", row[0]}, {"type", row[1]}, {"use", row[2]}, {"doc", row[3]}});
    return json;
  };
  return {{"op", o.op},
          {"versions", o.versions},
          {"deprecated", o.is_deprecated},
          {"runs", o.runs},
          {"providers", o.providers},
          {"gpu", o.gpu},
          {"gradient", o.gradient},
          {"doc", o.doc},
          {"inputs", list(Rows(o.inputs))},
          {"outputs", list(Rows(o.outputs))},
          {"attributes", list(Rows(o.attributes))},
          {"types", o.types}};
}

std::string Details(const Operator& o) {
  std::string text = Format(
      "\n### {}\n\n{}\n\n| | Name | Type | Use | Meaning |\n|---|---|---|---|---|\n", o.op, o.doc);
  for (const auto& [kind, rows] :
       {std::pair("input", Rows(o.inputs)), std::pair("output", Rows(o.outputs)),
        std::pair("attribute", Rows(o.attributes))}) {
    for (const Names& row : rows)
      text += Format("| {} | `{}` | {} | {} | {} |\n", kind, row[0], row[1], row[2], row[3]);
  }
  return text;
}

std::string AsMarkdown(const std::vector<Operator>& operators) {
  constexpr std::string_view kHead =
      "| Operator | Versions | Runs | GPU | Gradient |\n|---|---|---|---|---|\n";
  std::string standard(kHead), ours(kHead), details;
  int count = 0, running = 0, lacking = 0;
  for (const Operator& o : operators) {
    const bool is_ours = o.op.starts_with(kDomain);
    (is_ours ? ours : standard) +=
        Format("| {} | {} | {} | {} | {} |\n", o.op, o.Versions(), o.Runs(), o.gpu, o.gradient);
    if (is_ours) details += Details(o);
    count += is_ours ? 0 : 1;
    running += !is_ours && o.runs != "no" ? 1 : 0;
    lacking += !is_ours && o.runs != "no" && o.gradient == "no" ? 1 : 0;
  }
  return Format(
      "# Operators\n\n"
      "`ortt schema --markdown` writes this page, and `ortt schema OP` shows any operator in "
      "full.\n\n"
      "| Column | Values |\n|---|---|\n"
      "| Versions | The opsets in which the operator changed. Models from opset 9 on load. |\n"
      "| Runs | Without a GPU: the providers that have a kernel; `view` if it only changes "
      "strides; `composed` if it becomes other operators. |\n"
      "| GPU | With CUDA or OpenCL: `kernel` if it has one, for at least some forms and types; "
      "`fused` if it is a step of a generated element-wise kernel; `view`; `composed` if it "
      "becomes other operators or runs a body, whose own rows then apply; `cpu` if it stays "
      "there. `ortt inspect --provider` shows [where a model's nodes "
      "run](gpu.md#placement-and-copies). |\n"
      "| Gradient | `rule` if it has its own; `composed` if it takes those of the operators that "
      "it becomes; `stopped` if none "
      "passes by design; `not needed` if no float goes through it. |\n\n"
      "## ONNX's domain\n\n{} of these {} operators run, and {} of those lack a gradient.\n\n{}\n"
      "## The `ortt` domain\n\nA graph from `differentiate`, `ortt grad` or `ORTModule.export` may "
      "use these. Values of\n"
      "type `T` share one element type, and `any` is free.\n\n{}{}",
      running, count, lacking, standard, ours, details);
}

// They have no schemas here.
std::vector<Operator> ForeignOperators(const Environment& environment) {
  std::vector<Operator> found;
  for (const auto& [name, def] : environment.registry->ops()) {
    if (!def.is_foreign) continue;
    const CatalogEntry entry = {name, "onnxruntime defines this operator.", {1}};
    found.emplace_back(entry, environment).gradient = "composed";
  }
  std::ranges::sort(found, {}, &Operator::op);
  return found;
}

bool Mentions(const std::string& text, const std::string& query) {
  return strcasestr(text.c_str(), query.c_str()) != nullptr;
}

}  // namespace

void ShowSchemas::operator()() const {
  const Environment environment = MakeEnvironment();
  std::vector<Operator> all, named, by_name, by_doc;
  for (CatalogEntry& entry : Catalog()) all.emplace_back(std::move(entry), environment);
  if (style != Style::kMarkdown)
    std::ranges::move(ForeignOperators(environment), std::back_inserter(all));
  for (const Operator& o : all) {
    if (strcasecmp(o.op.c_str(), query.c_str()) == 0 ||
        strcasecmp(o.op.c_str(), Format("{}::{}", kDomain, query).c_str()) == 0) {
      named.push_back(o);
    }
    if (Mentions(o.op, query)) by_name.push_back(o);
    if (Mentions(o.doc, query)) by_doc.push_back(o);
  }
  const std::vector<Operator>& found = !named.empty() ? named : !by_name.empty() ? by_name : by_doc;
  ORTT_CHECK(!found.empty(), "no operator's name or description mentions '{}'", query);
  if (style == Style::kMarkdown) return Print(AsMarkdown(found));
  Json json = Json::array();
  Names pages;
  std::vector<Names> rows = {{"operator", "runs", "gradient", "versions", "gpu"}};
  for (const Operator& o : found) {
    json.push_back(AsJson(o));
    pages.push_back(AsText(o));
    rows.push_back({o.op, o.Runs(), o.gradient, o.Versions(), o.gpu});
  }
  if (style == Style::kJson) return PrintJson(json);
  Print(named.empty() ? Section(Format("{} operators", found.size()), rows).substr(1)
                      : Joined(pages, "\n"));
}

}  // namespace ortt::command
