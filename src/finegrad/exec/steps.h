// One function for each kind of step.
#pragma once

#include "finegrad/plan/program.h"

namespace finegrad::exec {

enum class Outcome : uint8_t { Done, ValueDiffers, IndexOutOfRange };

struct Memory {
  const plan::Program& program;
  std::byte* const* bases;
  std::byte* scratch;  // of the thread that runs the program

  std::byte* at(const plan::Address& address) const { return bases[address.base] + address.bytes; }
};

Outcome run_step(const plan::LoopStep& step, const Memory& memory);
Outcome run_step(const plan::ScalarStep& step, const Memory& memory);
Outcome run_step(const plan::ProductStep& step, const Memory& memory);
Outcome run_step(const plan::CallStep& step, const Memory& memory);

}  // namespace finegrad::exec
