// One run of a program: its arena and outputs, allocated and filled.
#pragma once

#include "finegrad/exec/run.h"
#include "finegrad/jit/replay.h"

namespace finegrad {

struct ProgramRun {
  ProgramRun(const plan::Program& program, std::span<std::byte* const> inputs,
             const ReplayOptions& options);

  Ref<Storage> arena;
  std::vector<Ref<Storage>> outputs;
  std::optional<exec::Miss> miss;
};

PlanSummary summarise(const plan::Program& program);

// All of a storage as a vector without history.
Tensor whole(Ref<Storage> storage);

}  // namespace finegrad
