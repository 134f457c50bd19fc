// Keeps the files that a subcommand writes apart from those that it reads, and from other runs'.
#pragma once

#include "command/commands.h"

namespace ortt::command {

using Paths = std::vector<Path>;

// Throws unless each of `results` can be written, and is none of the others and none of `sources`.
// Empty paths are left out.
void CheckResults(const Paths& results, Paths sources);

// Every file that goes into a run but the subject's weights, which a result may replace.
Paths SourcesOf(const Subject& subject, const v1::Model& model, const v1::TrainerOptions& options,
                const DataOptions& data);

// While it lives, no other process can claim the file. It locks `result` + ".ortt-lock".
class Claim {
 public:
  explicit Claim(const Path& result);
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim();

 private:
  Path lock_;
  int descriptor_ = -1;
};

}  // namespace ortt::command
