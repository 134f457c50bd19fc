// Keeps a subcommand from overwriting the files that it reads, or those of another run.
#pragma once

#include "command/commands.h"

namespace ortt::command {

using Paths = std::vector<Path>;

// Throws unless each of `results` can be written, and differs from the other results and from all
// of `sources`. Empty paths are ignored.
void CheckResults(const Paths& results, Paths sources);

// Every file that a run reads, except the subject's weights, which a result may replace.
Paths SourcesOf(const Subject& subject, const v1::Model& model, const v1::TrainerOptions& options,
                const DataOptions& data);

// While this object lives, no other process can claim the file. It locks `result` + ".ortt-lock".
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
