// Generates the code with which a team computes sums and moments, inside the body of ForTeams.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "core/base/dtype.h"

namespace ortt::gpu {

class Totals {
 public:
  // A lane has a vector of either results or terms, so one of the two widths is 1.
  Totals(int64_t result_width, int64_t term_width)
      : result_width_(result_width), term_width_(term_width) {}

  // Every member of the team gets the results: an expression for each sum, and two for each mean
  // and variance. They are valid after the code, where `e` counts within a vector.
  struct Round {
    std::string code;
    std::vector<std::string> results;
  };

  struct Terms {
    std::string name;
    DType dtype;
    std::string term;
    bool are_moments = false;
  };
  // Over the terms of the team's piece. `sweep(add)` gives the code for the vector that starts at
  // the term `r`, which must run `add` for each of its elements.
  Round OfTerms(const std::vector<Terms>& totals,
                const std::function<std::string(const std::string& add)>& sweep);

  // The kernel has the size `<name>_pieces`, and for moments `<name>_terms` and
  // `<name>_piece_size`. The expressions are those of the piece `p`.
  struct Pieces {
    std::string name;
    DType dtype;
    std::string sum_or_mean, variance;
  };
  // Over what an earlier kernel computed for each piece.
  Round OfPieces(const std::vector<Pieces>& totals);

  // The local memory of all the rounds so far. It must come first in the body.
  std::string Declarations() const;

 private:
  // A lane's shares of a total. `loop` repeats a statement for each, in which `e` is defined.
  // Moments are of `count` terms in all, and a share has `size` of them. It gives the `sum` and the
  // `squares` of their distances from a `shift`.
  struct Shares {
    DType dtype;
    std::string loop, sum;
    std::string count, size, shift, squares;
  };

  struct Addend {
    DType dtype;
    std::string loop, term;
  };

  Round Pool(const std::vector<Shares>& totals);
  Round AddUp(const std::vector<Addend>& addends);

  int64_t result_width_, term_width_;
  int arrays_ = 0;
  std::set<DType> types_;
};

}  // namespace ortt::gpu
