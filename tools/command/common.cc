#include "tools/command/common.h"

#include <algorithm>
#include <cstdio>

#include "api/access.h"
#include "api/losses.h"
#include "core/training/checkpoint.h"

namespace ortt::command {

void Print(std::string_view text) {
  const bool is_written = std::fwrite(text.data(), 1, text.size(), stdout) == text.size();
  ORTT_CHECK(is_written && std::fflush(stdout) == 0, "the standard output cannot be written");
}

std::string Printable(std::string_view text) {
  std::string safe;
  for (const char c : text) {
    const bool is_control = c != '\n' && std::iscntrl(static_cast<uint8_t>(c)) != 0;
    safe += is_control ? Format("\\x{:02x}", static_cast<int>(c)) : std::string(1, c);
  }
  return safe;
}

v1::TrainerOptions OptionsOf(const Subject& subject) {
  v1::TrainerOptions options = subject.options;
  if (subject.loss.ends_with(".onnx")) {
    options.loss = v1::Model::Load(subject.loss);
  } else if (!subject.loss.empty()) {
    options.loss = LossNamed(subject.loss);
  }
  return options;
}

NamedTensors LoadWeights(const Subject& subject, const NamedTensors& present) {
  if (subject.weights.empty()) return {};
  Safetensors file = ReadSafetensors(subject.weights);
  if (IsCheckpoint(file)) {
    VerifyCheckpoint(subject.weights, file);
    std::erase_if(file.tensors, [&](const auto& entry) {
      return entry.first.starts_with("optimizer/") && !present.contains(entry.first);
    });
  }
  return file.tensors;
}

void CheckResults(const std::vector<Path>& results, const Subject& subject,
                  const DataOptions& data) {
  std::vector<Path> taken = {subject.model, subject.model.string() + ".data", subject.loss};
  for (const std::string& source : data.sources) taken.push_back(PathOf(source));
  for (const Path& result : results) {
    if (result.empty()) continue;
    const AtomicFile trial(result);
    for (const Path& other : taken) {
      std::error_code ignored;
      ORTT_CHECK(
          std::filesystem::weakly_canonical(std::filesystem::absolute(result), ignored) !=
              std::filesystem::weakly_canonical(std::filesystem::absolute(other, ignored), ignored),
          "{} would overwrite a file that this command also uses", result.string());
    }
    taken.push_back(result);
  }
}

Batching::Batching(int64_t asked, const std::vector<v1::TensorInfo>& inputs)
    : size_(asked > 0 ? asked : 32) {
  for (const v1::TensorInfo& input : inputs) {
    if (input.shape.empty() || input.shape[0] <= 0) continue;
    size_ = input.shape[0];
    is_fixed_ = true;
    ORTT_CHECK(asked == 0 || asked == size_,
               "the model's input '{}' has a fixed batch size of {}. Export it with a dynamic one, "
               "or train with --accumulate",
               input.name, size_);
  }
}

std::vector<DimsView> Batching::Cut(DimsView rows) const {
  std::vector<DimsView> batches;
  while (std::ssize(rows) >= (is_fixed_ ? size_ : 1)) {
    const bool takes_rest = !is_fixed_ && std::ssize(rows) - 1 <= size_ && size_ > 1;
    batches.push_back(rows.first(takes_rest ? rows.size() : size_));
    rows = rows.subspan(batches.back().size());
  }
  return batches;
}

Dims Batching::Padded(DimsView rows) const {
  Dims padded(rows.begin(), rows.end());
  if (is_fixed_ && !rows.empty()) padded.resize(RoundUp(std::ssize(rows), size_), rows.back());
  return padded;
}

void Score::Add(double loss, int64_t rows, const NamedTensors& batch, const Tensor& output) {
  const auto* kind = std::get_if<v1::Loss>(&options_.loss);
  has_labels_ = kind && *kind == v1::Loss::kCrossEntropy;
  if (has_labels_) {
    const Tensor scores = Converted(output, DType::kFloat64);
    const int64_t classes = scores.shape().back();
    const double* row = scores.data<double>();
    rows = 0;
    for (const int64_t label : batch.at("labels").ToIntegers()) {
      rows += label >= 0 ? 1 : 0;
      right_ += std::max_element(row, row + classes) - row == label ? 1 : 0;
      row += classes;
    }
  }
  if (rows > 0) total_ += loss * static_cast<double>(rows);
  weight_ += rows;
}

std::optional<double> Score::accuracy() const {
  if (!has_labels_) return std::nullopt;
  return static_cast<double>(right_) / static_cast<double>(weight_);
}

std::string ScoredOutput(const v1::Model& model, const v1::TrainerOptions& options) {
  const Graph& graph = v1::Access::Unwrap(model).onnx().graph;
  return options.output.empty() ? graph.values[graph.outputs.at(0)].name : options.output;
}

void CheckClasses(const Dataset& data, const v1::Model& model, const v1::TrainerOptions& options) {
  if (data.class_count() == 0) return;
  const Graph& graph = v1::Access::Unwrap(model).onnx().graph;
  const ValueId output = FindValue(graph, graph.outputs, ScoredOutput(model, options), "output");
  const Dims shape = v1::Access::Describe(graph, {&output, 1})[0].shape;
  ORTT_CHECK(shape.empty() || shape.back() < 0 || shape.back() == data.class_count(),
             "the model has {} classes, but the data names {}, so their numbers are in doubt. Give "
             "the labels as numbers",
             shape.back(), data.class_count());
}

}  // namespace ortt::command
