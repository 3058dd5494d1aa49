// A tracked step on the clock of a schedule, with the storages that could move.
#pragma once

#include "finegrad/track/offload/schedule.h"
#include "finegrad/track/report.h"

namespace finegrad::track {

// A saved activation that only autograd holds from `unshared` until `needed`.
struct Candidate {
  Id tensor = kNone;
  int64_t bytes = 0;
  Tick saved = kNoTick, unshared = kNoTick, needed = kNoTick, freed = kNoTick;
};

struct Timeline {
  // For each tick: its time, and the most bytes of activations from then until the next.
  std::vector<int64_t> times, peaks;
  int64_t peak_before = 0;  // the first tick
  std::vector<PlannedSave> saves;
  std::vector<Id> saved_tensors;  // for each save
  std::vector<Candidate> candidates;
};

// Counts the activations of the report's device.
Timeline timeline_of(const Report& report);

}  // namespace finegrad::track
