// After its own outputs, each path gives its number and its outcome's.
#include "finegrad/region/path_set.h"

#include <array>

#include "finegrad/ops/create.h"
#include "finegrad/region/lane_run.h"
#include "finegrad/tensor/observer.h"
#include "finegrad/tensor/pool_vector.h"

namespace finegrad::region {
namespace {

constexpr size_t kMostPaths = 64;
constexpr size_t kMostInstructions = 1'000'000;

Id add_numbers(Trace& trace, const std::array<int64_t, 2>& numbers) {
  const auto bytes = std::as_bytes(std::span(numbers));
  trace.buffers.push_back({TraceBuffer::Origin::Constant, DType::Int64, std::ssize(numbers),
                           std::ssize(trace.constants)});
  trace.constants.insert(trace.constants.end(), bytes.begin(), bytes.end());
  return static_cast<Id>(trace.buffers.size() - 1);
}

}  // namespace

bool PathSet::is_full() const {
  return tree_ && (tree_->paths().size() >= kMostPaths || instructions_ >= kMostInstructions);
}

bool PathSet::add(RecordedPath recorded, size_t label) {
  Outcome outcome{label, {}};
  for (const Tensor& x : recorded.outputs) {
    outcome.outputs.push_back(
        {x.dtype(), x.storage().size, x.layout(), x.offset(), x.requires_grad()});
  }
  const int64_t number = std::ranges::find(outcomes_, outcome) - outcomes_.begin();
  recorded.buffers.push_back(
      add_numbers(recorded.trace, {tree_ ? std::ssize(tree_->paths()) : 0, number}));
  const auto path = std::make_shared<Path>(std::move(recorded.trace), std::move(recorded.inputs),
                                           std::move(recorded.buffers), number);
  if (tree_ && !tree_->fits(*path)) return false;

  tree_ = tree_ ? tree_->with(path) : std::make_shared<PathTree>(path, passes_);
  instructions_ += path->trace.instructions.size();
  if (number == std::ssize(outcomes_)) outcomes_.push_back(std::move(outcome));
  routines_.clear();
  for (size_t i = 0; i < outcomes_.size(); ++i) routines_.push_back(as_routine(tree_, i));
  return true;
}

std::optional<PathSet::Result> PathSet::run(std::span<const Tensor> inputs) const {
  // A routine that runs the host's code may let another thread add a path.
  const std::shared_ptr<const PathTree> tree = tree_;
  if (!tree) return std::nullopt;
  PoolVector<LaneArray> arrays;
  for (const Tensor& input : inputs) arrays.push_back({input.view().array()});
  std::vector<Tensor> wholes;
  PoolVector<LaneArray> targets;
  size_t number = 0;
  const auto allocate = [&](const Path& path) {
    number = path.outcome;
    for (const Id output : path.outputs) {
      const TraceBuffer& buffer = path.trace.buffers[output];
      wholes.emplace_back(Root::make(Storage::allocate(buffer.dtype, buffer.size)),
                          Layout::contiguous({buffer.size}));
      targets.push_back({wholes.back().view().array()});
    }
    return std::span<const LaneArray>(targets);
  };
  {
    const Observed op("region");
    const Unobserved steps;
    if (!run_lanes(*tree, 0, 1, arrays, std::ref(allocate))) return std::nullopt;
    if (op) op.notes(wholes, inputs);
  }

  const Ref<Root> numbers(&wholes.back().root());
  if (is_tracing()) {
    trace_routine(routines_[number], wholes, inputs);
    // The outcome steers the host's code, so the call stays in a plan that reads no output of it.
    observe(Tensor(numbers, Layout(), 1));
  }
  Result result{number, {}, Tensor(numbers, Layout())};
  for (const Output& output : outcomes_[number].outputs) {
    result.outputs.emplace_back(Ref(&wholes[result.outputs.size()].root()), output.layout,
                                output.offset);
  }
  return result;
}

}  // namespace finegrad::region
