#include "command/data/dataset.h"

#include <miniz.h>

#include <cmath>
#include <cstring>

#include "command/data/numpy.h"
#include "core/io/safetensors.h"

namespace ortt {
namespace {

using Input = v1::TensorInfo;

std::string Lowercase(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<uint8_t>(c)));
  return text;
}

// Whether an input is, by its name, what a loss compares the outputs with.
bool IsTarget(const std::string& name) {
  return Contains({"y", "label", "labels", "target", "targets", "class"}, Lowercase(name));
}

// An array from a file. If neither the user nor the file names it, it may go to any input.
struct Array {
  std::string name;
  Tensor tensor;
  std::string origin;
  bool is_positional = false;
};

// Assigns columns to inputs: first by name, then the target's columns, and then all remaining
// columns to the one remaining input.
class ColumnSorter {
 public:
  ColumnSorter(std::vector<Column> columns, Dataset::Findings& findings)
      : columns_(std::move(columns)), findings_(findings) {}

  NamedTensors Sort(std::vector<Input> inputs, const DataOptions& options) && {
    for (const std::string& name : options.ignored) Take(name);
    std::vector<Column> targets;
    for (const std::string& name : options.targets) targets.push_back(Take(name));
    const auto target = std::ranges::find_if(inputs, [](auto& i) { return IsTarget(i.name); });
    const bool has_target = target != inputs.end() && inputs.size() > 1;
    if (targets.empty() && has_target && Contains(NamesOf(columns_), target->name))
      targets = {Take(target->name)};
    if (targets.empty()) targets = TakeTarget(has_target);
    if (has_target) {
      Give(*target, targets);
      inputs.erase(target);
    }
    if (inputs.size() == 1) {
      Give(inputs[0], columns_);
    } else {
      for (const Input& input : inputs) Give(input, {Take(input.name)});
    }
    return std::move(tensors_);
  }

 private:
  Column Take(const std::string& name) {
    auto found = std::ranges::find(columns_, name, &Column::name);
    if (found == columns_.end()) {
      found = std::ranges::find_if(columns_,
                                   [&](auto& c) { return Lowercase(c.name) == Lowercase(name); });
    }
    ORTT_CHECK(found != columns_.end(), "it has no column named '{}'. It has {}", name,
               Listed(NamesOf(columns_)));
    Column column = std::move(*found);
    columns_.erase(found);
    return column;
  }

  // A column that is clearly a target is never used as a feature, even if no target is needed.
  std::vector<Column> TakeTarget(bool is_needed) {
    Names named = NamesOf(columns_);
    std::erase_if(
        named, [](const std::string& name) { return !IsTarget(name) || (Lowercase(name) == "y"); });
    ORTT_CHECK(named.size() < 2, "{} could each be the target. Choose with --target",
               Listed(named));
    if (!named.empty()) return {Take(named[0])};
    if (!is_needed || columns_.empty()) return {};
    Names all = NamesOf(columns_);
    std::transform(all.begin(), all.end(), all.begin(), Lowercase);
    const bool has_lone_y = Contains(all, "y") && !Contains(all, "x");
    return {Take(has_lone_y ? "y" : NamesOf(columns_).back())};
  }

  void Give(const Input& input, const std::vector<Column>& columns) {
    ORTT_CHECK(!columns.empty(), "no column is left for the input '{}'", input.name);
    const int64_t rows = std::ssize(columns[0].values);
    const int64_t width = std::ssize(columns);
    const bool is_label = IsTarget(input.name) && width == 1;
    const Tensor tensor =
        Tensor::Empty(DType::kFloat64, width == 1 ? Dims{rows} : Dims{rows, width});
    for (int64_t index = 0; index < width; ++index) {
      const Column& column = columns[index];
      const bool has_classes =
          is_label && input.dtype == v1::DType::kInt64 && !column.classes.empty();
      ORTT_CHECK(column.fault.empty() || has_classes, "{}", column.fault);
      if (has_classes) findings_.class_count = std::ssize(column.classes);
      if (has_classes)
        findings_.remarks.push_back(
            Format("classes, from 0: {}", Listed(column.classes, SIZE_MAX)));
      for (int64_t row = 0; row < rows; ++row)
        tensor.data<double>()[row * width + index] = column.values[row];
    }
    findings_.remarks.push_back(Format("{}: {} {}", input.name, width == 1 ? "column" : "columns",
                                       Listed(NamesOf(columns))));
    tensors_[input.name] = tensor;
  }

  static Names NamesOf(const std::vector<Column>& columns) {
    Names names;
    for (const Column& column : columns) names.push_back(column.name);
    return names;
  }

  std::vector<Column> columns_;
  Dataset::Findings& findings_;
  NamedTensors tensors_;
};

std::vector<Array> Read(const std::string& source, std::vector<Input> inputs,
                        const DataOptions& options, Dataset::Findings& findings) {
  const Path path = PathOf(source);
  const std::string chosen = source.substr(0, path == source ? 0 : source.find('='));
  if (!chosen.empty()) {
    std::erase_if(inputs, [&](const Input& input) { return input.name != chosen; });
    ORTT_CHECK(!inputs.empty(), "the model has no input named '{}'", chosen);
  }
  const std::string kind = Lowercase(path.extension());
  NamedTensors tensors = kind == ".safetensors" ? ReadSafetensors(path).tensors : AtFile(path, [&] {
    const std::string bytes = ReadFile(path);
    if (kind == ".npy") return NamedTensors{{path.stem(), ParseNpy(bytes)}};
    if (kind == ".npz") return ParseNpz(bytes);
    ORTT_CHECK(kind == ".csv" || kind == ".tsv" || kind == ".txt",
               "data must be .npy, .npz, .safetensors or .csv");
    return ColumnSorter(ParseCsv(bytes, options.csv), findings).Sort(inputs, options);
  });
  ORTT_CHECK(chosen.empty() || tensors.size() == 1,
             "{} has {} arrays, so it cannot be the input '{}'", path.string(), tensors.size(),
             chosen);
  std::vector<Array> arrays;
  for (auto& [name, tensor] : tensors) {
    const bool is_positional = chosen.empty() && (kind == ".npy" || name.starts_with("arr_"));
    arrays.push_back(
        {chosen.empty() ? name : chosen, std::move(tensor), path.string(), is_positional});
  }
  return arrays;
}

// Matches arrays to inputs: first by exact name, then a lone target and a lone other input, and
// then the rest in order.
std::map<std::string, Array> Match(std::vector<Array> arrays, const std::vector<Input>& inputs) {
  std::map<std::string, Array> matched;
  const auto pair_up = [&](auto input_fits, auto array_fits, bool must_be_alone) {
    for (const Input& input : inputs) {
      const auto is_open = [&](const Input& i) {
        return !matched.contains(i.name) && input_fits(i);
      };
      const auto fits = [&](const Array& array) { return array_fits(array, input); };
      const auto array = std::ranges::find_if(arrays, fits);
      if (!is_open(input) || array == arrays.end()) continue;
      if (must_be_alone &&
          (std::ranges::count_if(inputs, is_open) > 1 || std::ranges::count_if(arrays, fits) > 1))
        continue;
      matched[input.name] = std::move(*array);
      arrays.erase(array);
    }
  };
  const auto any = [](const Input&) { return true; };
  pair_up(
      any, [](const Array& a, const Input& i) { return a.name == i.name; }, false);
  pair_up([](const Input& i) { return IsTarget(i.name); },
          [](const Array& a, auto&) { return IsTarget(a.name); }, true);
  pair_up([](const Input& i) { return !IsTarget(i.name); },
          [](const Array& a, auto&) { return !IsTarget(a.name); }, true);
  pair_up(
      any, [](const Array& a, auto&) { return a.is_positional; }, false);
  Names spare;
  for (const Array& array : arrays) {
    ORTT_CHECK(!matched.contains(array.name), "the input '{}' is given twice", array.name);
    spare.push_back(array.name);
  }
  for (const Input& input : inputs) {
    ORTT_CHECK(matched.contains(input.name),
               "the data has nothing for the input '{}'. Arrays left over: {}", input.name,
               Listed(spare));
  }
  return matched;
}

// Flat rows, and rows that differ only in axes of size 1, take the shape that the model declares.
Tensor Shaped(const Tensor& tensor, const Input& input) {
  ORTT_CHECK(!tensor.shape().empty() && tensor.shape()[0] > 0, "it has no rows");
  if (!input.has_shape) return tensor;
  ORTT_CHECK(!input.shape.empty(), "the model takes one number for it, not rows");
  const Dims given = SubDims(tensor.shape(), 1);
  const Dims declared = SubDims(input.shape, 1);
  if (std::ranges::count(declared, -1) > 0) return tensor;
  const auto squeezed = [](Dims shape) {
    std::erase(shape, 1);
    return shape;
  };
  ORTT_CHECK(squeezed(given) == squeezed(declared) || given == Dims{Product(declared)},
             "each row has the shape {}, but the model takes {}", ToString(given),
             ToString(declared));
  return tensor.Viewed({Layout::RowMajor(tensor.dtype(), Join(Dims{tensor.shape()[0]}, declared))});
}

void CheckForNaN(const Tensor& tensor) {
  const int64_t found = FindElement(tensor, [](double x) { return std::isnan(x); });
  ORTT_CHECK(found < 0, "row {}, counted from 0, has a NaN",
             found / (tensor.count() / tensor.shape()[0]));
}

}  // namespace

Path PathOf(const std::string& source) {
  const size_t equals = source.find('=');
  std::error_code ignored;
  return equals == std::string::npos || std::filesystem::exists(source, ignored)
             ? source
             : source.substr(equals + 1);
}

Dataset::Dataset(const DataOptions& options, const std::vector<Input>& inputs) {
  ORTT_CHECK(!inputs.empty(), "the model takes no inputs");
  std::vector<Array> arrays;
  for (const std::string& source : options.sources) {
    for (Array& array : Read(source, inputs, options, findings_))
      arrays.push_back(std::move(array));
  }
  std::map<std::string, Array> matched = Match(std::move(arrays), inputs);
  for (const Input& input : inputs) {
    const Array array = std::move(matched.at(input.name));
    try {
      const Tensor& tensor = tensors_[input.name] =
          Converted(Shaped(array.tensor, input), static_cast<DType>(input.dtype));
      CheckForNaN(tensor);
      ORTT_CHECK(rows_ == 0 || tensor.shape()[0] == rows_, "it has {} rows, but '{}' has {}",
                 tensor.shape()[0], inputs[0].name, rows_);
      rows_ = tensor.shape()[0];
    } catch (const Error& error) {
      throw error.At(Format("{}, for the input '{}'", array.origin, input.name));
    }
    if (array.name != input.name)
      findings_.remarks.push_back(Format("{}: '{}' of {}", input.name, array.name, array.origin));
  }
}

uint32_t Dataset::Checksum() const {
  mz_ulong sum = MZ_CRC32_INIT;
  for (const auto& [name, tensor] : tensors_)
    sum = mz_crc32(sum, tensor.data<uint8_t>(), tensor.layout().bytes());
  return sum;
}

NamedTensors Dataset::Batch(DimsView indices) const {
  NamedTensors batch;
  for (const auto& [name, all] : tensors_) {
    const Tensor& part = batch[name] =
        Tensor::Empty(all.dtype(), Join(Dims{std::ssize(indices)}, SubDims(all.shape(), 1)));
    const int64_t size = all.layout().bytes() / rows_;
    for (int64_t row = 0; row < std::ssize(indices); ++row) {
      std::memcpy(part.data<char>() + row * size, all.data<char>() + indices[row] * size, size);
    }
  }
  return batch;
}

}  // namespace ortt
