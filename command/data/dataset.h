// The rows of data files, matched to a model's inputs.
#pragma once

#include "command/data/csv.h"
#include "core/io/files.h"
#include "models/names.h"
#include "ortt/tensor.h"

namespace ortt {

struct DataOptions {
  Names sources;  // Each is a path, or INPUT=PATH.
  Names targets;  // The CSV columns that hold the labels or the target.
  Names ignored;  // CSV columns.
  CsvOptions csv;
};

// The path of a source, without any "INPUT=".
Path PathOf(const std::string& source);

class Dataset {
 public:
  struct Findings {
    Names remarks;
    int64_t class_count = 0;
  };

  // Holds a tensor for each of `inputs`, in that input's type. Throws unless all have the same
  // number of rows.
  Dataset(const DataOptions& options, const std::vector<v1::TensorInfo>& inputs);

  int64_t rows() const { return rows_; }

  // What was decided about the files, for the user to check.
  const Names& remarks() const { return findings_.remarks; }

  // How many classes a CSV file names with words, or 0.
  int64_t class_count() const { return findings_.class_count; }

  uint32_t Checksum() const;

  NamedTensors Batch(DimsView indices) const;

 private:
  NamedTensors tensors_;
  int64_t rows_ = 0;
  Findings findings_;
};

}  // namespace ortt
