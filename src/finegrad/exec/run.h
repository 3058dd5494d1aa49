// Runs a program on the CPU.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "finegrad/plan/program.h"

namespace finegrad::exec {

// Why a run was abandoned, and at which place in the user's code.
struct Miss {
  std::string reason;
  uint32_t place = 0;
};

inline constexpr const char* kValueDiffers = "a value read from a tensor has changed";
inline constexpr const char* kIndexOutOfRange = "an index is out of range";

// `bases` has the arena, a spare entry for the constants, the inputs and the outputs. Inputs are
// only read. It touches no tensor, so it needs no lock of the host's.
std::optional<Miss> run(const plan::Program& program, std::span<std::byte*> bases);
// The same, appending the steady clock's count before the first step and after each.
std::optional<Miss> run(const plan::Program& program, std::span<std::byte*> bases,
                        std::vector<int64_t>& times);

// Copies a value from its location to contiguous memory.
void copy_from(const plan::Location& location, const std::byte* base, DType dtype, int64_t size,
               std::byte* to);

}  // namespace finegrad::exec
