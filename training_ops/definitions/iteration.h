// The structure that Loop and Scan share.
#pragma once

#include "core/graph/graph.h"

namespace ortt {

// The roles of the inputs and outputs of a Loop or a Scan. Its inputs and those of its body are, in
// order: a Loop's count and condition, the states, a Scan's sequences, and the captured values. Its
// outputs are the states and then sequences. A Loop's body outputs the condition before them.
struct Iteration {
  // Checks the counts.
  Iteration(const std::string& op, const Attributes& attributes, int64_t inputs, int64_t outputs);

  int64_t states() const { return first_sequence - first_state; }

  // How the iterations run over a sequence.
  struct Way {
    int64_t axis = 0;
    bool is_reversed = false;
  };

  Subgraph body;
  int64_t first_state, first_sequence, first_captured;
  int64_t first_result;  // The index of the body output that is the node's first output.
  std::vector<Way> reads, writes;
};

}  // namespace ortt
