#include "finegrad/exec/run.h"

#include <chrono>
#include <stdexcept>

#include "finegrad/exec/steps.h"
#include "finegrad/tensor/interrupts.h"
#include "finegrad/tensor/pool.h"

namespace finegrad::exec {

Outcome run_step(const plan::CallStep& step, const Memory& memory) {
  const pool::Buffer room(step.arguments.size() * sizeof(LaneArray));
  const std::span all(reinterpret_cast<LaneArray*>(room.data()), step.arguments.size());
  std::ranges::transform(step.arguments, all.begin(), [&](const plan::CallStep::Argument& given) {
    return LaneArray{{memory.at(given.start), given.layout.get(), given.dtype},
                     given.lanes.stride,
                     given.lanes.table};
  });
  step.routine->run_lanes(step.lanes, all.first(step.outputs), all.subspan(step.outputs));
  return Outcome::Done;
}

void copy_from(const plan::Location& location, const std::byte* base, DType dtype, int64_t size,
               std::byte* to) {
  if (size == 0) return;
  kernels::active.load[static_cast<int>(dtype)](to, base + location.offset * size_of(dtype),
                                                {1, 0, nullptr}, {size, location.pitch, nullptr});
}

namespace {

template <class Tick>
std::optional<Miss> run_steps(const plan::Program& program, std::span<std::byte*> bases,
                              const Tick& tick) {
  std::byte* arena = bases[plan::kArena];
  bases[plan::kConstants] = const_cast<std::byte*>(program.constants.data());
  std::ranges::copy(program.arena_constants, arena);
  for (const plan::Transfer& input : program.copies_in) {
    const int64_t item = size_of(input.dtype);
    std::copy_n(bases[input.base], input.size * item, arena + input.location.offset * item);
  }

  const pool::Buffer scratch(program.scratch_bytes);
  const Memory memory{program, bases.data(), scratch.data()};
  for (const plan::Step& step : program.steps) {
    tick();
    allow_interrupt();
    Outcome outcome = Outcome::Done;
    try {
      outcome = std::visit([&](const auto& work) { return run_step(work, memory); }, step.work);
    } catch (const std::runtime_error& error) {
      return Miss{error.what(), step.place};
    }
    if (outcome == Outcome::ValueDiffers) return Miss{kValueDiffers, step.place};
    if (outcome == Outcome::IndexOutOfRange) return Miss{kIndexOutOfRange, step.place};
  }

  for (const plan::Transfer& output : program.copies_out) {
    copy_from(output.location, arena, output.dtype, output.size, bases[output.base]);
  }
  tick();
  return std::nullopt;
}

}  // namespace

std::optional<Miss> run(const plan::Program& program, std::span<std::byte*> bases) {
  return run_steps(program, bases, [] {});
}

std::optional<Miss> run(const plan::Program& program, std::span<std::byte*> bases,
                        std::vector<int64_t>& times) {
  return run_steps(program, bases, [&] {
    times.push_back(std::chrono::steady_clock::now().time_since_epoch().count());
  });
}

}  // namespace finegrad::exec
