// What several subcommands do alike.
#pragma once

#include "tools/command/commands.h"

namespace ortt::command {

void Print(std::string_view text);

// With control characters escaped, since names from a file must not steer a terminal.
std::string Printable(std::string_view text);

// The subject's options, with its loss loaded.
v1::TrainerOptions OptionsOf(const Subject& subject);

// Those of the subject's weights file that the model has. Empty if there is no such file.
NamedTensors LoadWeights(const Subject& subject, const NamedTensors& present);

// Throws unless each of `results` can be written, and is none of the other files. Empty paths are
// left out.
void CheckResults(const std::vector<Path>& results, const Subject& subject,
                  const DataOptions& data = {});

// Cuts lists of rows into batches that the model takes.
class Batching {
 public:
  Batching(int64_t asked, const std::vector<v1::TensorInfo>& inputs);

  int64_t size() const { return size_; }

  // A model with a fixed batch size loses the rows that are left over. For any other, a last batch
  // of one row joins the one before it, since batch norm cannot train on it.
  std::vector<DimsView> Cut(DimsView rows) const;

  // Rows that Cut would lose are filled up with repeats instead.
  Dims Padded(DimsView rows) const;

 private:
  int64_t size_;
  bool is_fixed_ = false;
};

// The mean loss over batches, and for a classifier the share of its answers that are right.
class Score {
 public:
  explicit Score(const v1::TrainerOptions& options) : options_(options) {}

  void Add(double loss, int64_t rows, const NamedTensors& batch, const Tensor& output);

  double loss() const { return total_ / static_cast<double>(weight_); }
  std::optional<double> accuracy() const;

 private:
  const v1::TrainerOptions& options_;
  double total_ = 0;
  int64_t weight_ = 0;
  int64_t right_ = 0;
  bool has_labels_ = false;
};

// The name of the output that the loss reads.
std::string ScoredOutput(const v1::Model& model, const v1::TrainerOptions& options);

// Classes that are words get their numbers from the file, so it must have all of the model's.
void CheckClasses(const Dataset& data, const v1::Model& model, const v1::TrainerOptions& options);

}  // namespace ortt::command
