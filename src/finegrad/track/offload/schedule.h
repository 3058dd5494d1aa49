// Which saved storages a step moves out, and when they return.
#pragma once

#include <cstdint>
#include <vector>

namespace finegrad::track {

// A plan acts only when autograd saves a tensor or first unpacks one. Those moments, in the order
// in which they were tracked, are its clock.
using Tick = int32_t;
inline constexpr Tick kNoTick = INT32_MAX;

// One call of the pack hook. What it says of the storage is the same for all that storage's saves.
struct PlannedSave {
  Tick saved = 0;
  Tick unpacked = kNoTick;
  bool begins_forward = false;  // the first save, or one that follows an unpack
  int64_t bytes = 0;
  bool is_movable = false;
  Tick leaves = kNoTick;  // only if the storage was chosen
  Tick returns = kNoTick;
};

struct Schedule {
  int64_t budget = 0;
  bool on_cpu = false;
  // The peak of the activations' bytes: as tracked, and with the moves.
  int64_t tracked_peak = 0;
  int64_t peak = 0;
  // What moves: places in the report's tensors, the largest bytes x idle time first.
  std::vector<uint32_t> tensors;
  int64_t bytes = 0;
  std::vector<PlannedSave> saves;
  // For each tick, how many bytes of movable storages may be in memory until the next.
  std::vector<int64_t> allowance;
};

}  // namespace finegrad::track
