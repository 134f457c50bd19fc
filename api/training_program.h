// From an ONNX model to something that trains.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "api/environment.h"
#include "core/autodiff/split.h"
#include "core/graph/onnx_io.h"
#include "core/runtime/program.h"

namespace ortt {

// What a forward run and its backward would take.
struct StepForecast {
  Tensors slots;           // As Forecast::outputs.
  int64_t peak_bytes = 0;  // Beyond the inputs, and with the gradients.
};

// A forward program, and one for each stage of backward. It keeps nothing between their runs.
class TrainingProgram {
 public:
  // `wrt` names the inputs that want gradients. With none, there is only a forward program.
  TrainingProgram(std::string_view onnx_model, const std::vector<std::string>& wrt,
                  const Environment& environment);
  // The same for a normalised graph. `dropped` is as for SplitTraining.
  TrainingProgram(Graph graph, const ValueIds& wrt, const Environment& environment,
                  const ValueIds& dropped = {});

  const TrainingGraphs& graphs() const { return graphs_; }
  const Program& forward() const { return forward_; }
  const Program& backward(size_t stage) const { return backward_.at(stage); }

  // Which of `inputs` are floats on the host that backward reads too. Moving them to the device
  // first spares each direction a copy of its own.
  std::vector<int> ReadTwice(const Tensors& inputs) const;

  // As Program::Preview.
  std::optional<StepForecast> Preview(const Tensors& inputs, int threads) const;

 private:
  TrainingProgram(TrainingGraphs graphs, const Environment& environment);

  TrainingGraphs graphs_;
  Program forward_;
  std::vector<Program> backward_;
};

// The model with its backward nodes appended. `wrt` names inputs or initializers, and `outputs`
// the outputs that take a gradient: by default, each that is a float. A `portable` result has only
// standard operators.
Graph Differentiate(const Model& model, const std::vector<std::string>& wrt,
                    const std::optional<std::vector<std::string>>& outputs,
                    const Environment& environment, bool portable = false);

}  // namespace ortt
