#include "training_ops/cpu/tile_program.h"

#include <algorithm>
#include <set>

#include "training_ops/cpu/scalar_loops.h"

namespace ortt::cpu {

TileProgram::TileProgram(const Graph& body, const std::vector<bool>& is_direct)
    : summed(body.outputs.size(), kNoValue),
      registers(body.values.size(), -1),
      written(body.values.size(), -1),
      last_read(body.values.size(), -1) {
  const auto output_index = [&](ValueId value) {
    return std::find(body.outputs.begin(), body.outputs.end(), value) - body.outputs.begin();
  };
  for (const Node& node : body.nodes) {
    const ValueId output = node.outputs[0];
    if (node.op == "ortt::SumToShape") {
      summed[output_index(output)] = node.inputs[0];
      last_read[node.inputs[0]] = INT32_MAX;
      continue;
    }
    written[output] = static_cast<int>(instructions.size());
    Instruction& instruction = instructions.emplace_back();
    instruction.loop = FindLoop(node.op, node.attributes, body.values[node.inputs.back()].dtype,
                                body.values[output].dtype);
    instruction.output = output;
    for (size_t slot = 0; slot < instruction.inputs.size(); ++slot) {
      const ValueId input = instruction.inputs[slot] =
          node.inputs[std::min(slot, node.inputs.size() - 1)];
      last_read[input] = std::max(last_read[input], written[output]);
    }
  }

  for (const ValueInfo& value : body.values) {
    widest_element = std::max(widest_element, SizeOf(value.dtype));
  }
  for (size_t index = 0; index < body.inputs.size(); ++index) {
    if (!is_direct[index]) registers[body.inputs[index]] = register_count++;
  }
  std::set<int> free;
  for (const Instruction& instruction : instructions) {
    const ValueId output = instruction.output;
    const auto release_inputs = [&](bool of_same_width) {
      for (const ValueId input : instruction.inputs) {
        const bool same = SizeOf(body.values[input].dtype) == SizeOf(body.values[output].dtype);
        if (same != of_same_width || written[input] < 0 || registers[input] < 0) continue;
        if (last_read[input] == written[output]) free.insert(registers[input]);
      }
    };
    // A loop can write over an input only if their elements coincide.
    release_inputs(/*of_same_width=*/true);
    if (output_index(output) == std::ssize(body.outputs)) {
      registers[output] = free.empty() ? register_count++ : free.extract(free.begin()).value();
    }
    release_inputs(/*of_same_width=*/false);
  }
}

}  // namespace ortt::cpu
