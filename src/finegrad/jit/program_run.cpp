#include "finegrad/jit/program_run.h"

#include "finegrad/tensor/observer.h"

namespace finegrad {
namespace {

// About 100 microseconds.
constexpr int64_t kLargeWork = 1'000'000;
constexpr size_t kSitesReported = 5;

}  // namespace

ProgramRun::ProgramRun(const plan::Program& program, std::span<std::byte* const> inputs,
                       const ReplayOptions& options)
    : arena(Storage::allocate(DType::Bool, program.arena_bytes)) {
  std::vector<std::byte*> bases = {arena->data, nullptr};
  bases.insert(bases.end(), inputs.begin(), inputs.end());
  for (const plan::Program::Output& output : program.outputs) {
    bases.push_back(outputs.emplace_back(Storage::allocate(output.dtype, output.size))->data);
  }
  std::vector<int64_t> times;
  const auto run = [&] {
    const bool is_timed = observer != nullptr;
    const Unobserved routines;
    miss = is_timed ? exec::run(program, bases, times) : exec::run(program, bases);
    return !miss;
  };
  if (options.around_run) {
    options.around_run(run, program.work > kLargeWork, program.has_effects);
  } else {
    run();
  }
  if (!miss && !times.empty()) observer->ran({program, inputs, *arena, outputs, times});
}

PlanSummary summarise(const plan::Program& program) {
  PlanSummary summary;
  for (const plan::Program::Tally& tally : program.tallies) {
    summary.ops += tally.instructions;
    summary.steps += tally.batches;
    if (tally.batches > 1)
      summary.unbatched.push_back({tally.place, tally.instructions, tally.batches});
  }
  std::ranges::sort(summary.unbatched, std::greater(), &PlanSummary::Site::steps);
  summary.unbatched.resize(std::min(summary.unbatched.size(), kSitesReported));
  return summary;
}

Tensor whole(Ref<Storage> storage) {
  const int64_t size = storage->size;
  return {Root::make(std::move(storage)), Layout::contiguous({size})};
}

}  // namespace finegrad
