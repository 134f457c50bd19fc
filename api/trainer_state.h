// Everything about a Trainer that changes as it trains, and how a checkpoint holds it.
#pragma once

#include <set>

#include "api/model_state.h"
#include "api/optimizer.h"
#include "core/training/checkpoint.h"
#include "core/training/schedule.h"

namespace ortt {

struct TrainerState {
  TrainerState(const v1::Model& from, const v1::TrainerOptions& given);

  // One update can ruin the weights or the running statistics while the loss before it was still
  // finite.
  void CheckWeights() const;

  Checkpoint ToCheckpoint(const v1::Trainer::Notes& notes) const;

  // Changes nothing unless all of the checkpoint fits.
  v1::Trainer::Notes Restore(const Checkpoint& checkpoint);

  v1::TrainerOptions options;
  UpdateRule rule;
  ModelState model;
  Schedule schedule;
  Optimizer::State moments;
  NamedTensors totals;  // The sum of the gradients of the `pending` batches since the last update.
  std::set<std::string> statistics;  // The untrained weights that a step has updated.
  int64_t pending = 0;
  int64_t step = 0;
};

// Throws unless it makes sense.
Schedule Checked(const v1::Schedule& schedule);

// The notes in a checkpoint, which may be needed before there is a trainer to load it into.
v1::Trainer::Notes NotesOf(const Checkpoint& checkpoint);

}  // namespace ortt
