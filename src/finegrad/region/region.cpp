#include "finegrad/region/region.h"

#include <cstring>

#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/views.h"

namespace finegrad::region {
namespace {

// Written out, a straight path batches with the code around it. From this length on, planning it
// once matters more.
constexpr int64_t kLongPath = 128;
// A call's guard and its run cost about as much as this many eager ops.
constexpr int64_t kOverhead = 48;
// The backward computes the values again, and gives each input a dense gradient. That pays where an
// op's cost is not in its elements.
constexpr int64_t kSmallWork = 128;
// In a plan the ops around it gain too, so it may have this many more elements in its inputs.
constexpr int64_t kFreeElements = 2048;

}  // namespace

Region::Region(std::span<const Tensor> inputs, const Passes& passes)
    : passes_(passes), paths_(passes), snapshots_(inputs.size()) {
  for (const Tensor& x : inputs) {
    inputs_.push_back({x.dtype(), x.shape(), x.strides(), x.requires_grad(), x.root().kind});
  }
}

bool Region::accepts(std::span<const Tensor> inputs) const {
  return modes.grad_enabled == modes_.grad_enabled && modes.default_float == modes_.default_float &&
         std::ranges::equal(inputs, inputs_, [](const Tensor& x, const Input& input) {
           return x.dtype() == input.dtype && x.requires_grad() == input.requires_grad &&
                  x.root().kind == input.kind && x.shape() == input.sizes &&
                  x.strides() == input.strides;
         });
}

bool Region::suits_a_plan() const {
  return path_count() > 1 || (longest_ >= kLongPath && derivatives_.empty());
}

void Region::weigh(const Path& path, bool has_tape) {
  const int64_t length = std::ssize(path.trace.instructions);
  int64_t elements = 0;
  for (const Layout& input : path.inputs) elements += input->numel;
  const int64_t work = path.work + elements;
  longest_ = std::max(longest_, length);
  is_too_wide_ =
      (has_tape || !derivatives_.empty()) && elements > kFreeElements + kSmallWork * longest_;
  has_checks_ = has_checks_ || !path.checks.empty();

  pays_alone_ = pays_alone_ || (has_tape ? length >= 2 * kOverhead && work <= kSmallWork * length
                                         : length >= kOverhead);
}

bool Region::add(RecordedPath recorded, size_t label) {
  Ending ending{label, std::move(recorded.views)};
  const size_t number = std::ranges::find(endings_, ending) - endings_.begin();
  if (number == endings_.size()) endings_.push_back(std::move(ending));
  std::optional<PathTape> tape = std::move(recorded.tape);
  if (!paths_.add(std::move(recorded), number)) return false;
  const std::shared_ptr<const Path>& path = paths_.tree()->paths().back();
  weigh(*path, tape.has_value());
  if (!tape) return true;
  std::shared_ptr<Derivative>& derivative = derivatives_[path->outcome];
  if (!derivative) derivative = std::make_shared<Derivative>(passes_);
  derivative->add(static_cast<int64_t>(path_count()) - 1, path, std::move(*tape));
  return true;
}

// The backward reads inputs that no derivative would save, and that the caller is free to change.
// Calls with one input share its copy, which lets their products merge.
Tensor Region::snapshot_of(size_t position, const Tensor& input) const {
  const Storage& storage = input.storage();
  const auto source = std::tuple(storage.trace, storage.buffer, storage.version, input.offset());
  Snapshot& last = snapshots_[position];
  const bool serves =
      last.copy.defined() && input.layout()->dense && !input.layout()->shift.amount &&
      (!is_tracing() || (recorder->knows(last.copy.storage()) && last.source == source)) &&
      std::memcmp(last.copy.view().data(), input.view().data(),
                  input.numel() * size_of(input.dtype())) == 0;
  if (serves) return last.copy;
  Tensor copy = clone(detach(input));
  last = {input.layout()->shift.amount ? Tensor() : copy, source};
  return copy;
}

Tensors Region::with_histories(PathSet::Result run, std::span<const Tensor> inputs) const {
  Tensors outputs = std::move(run.outputs);
  const auto derivative = derivatives_.find(run.outcome);
  if (derivative == derivatives_.end()) return outputs;
  Tensors recorded(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (paths_.outcome(run.outcome).outputs[i].requires_grad) recorded[i] = outputs[i];
  }
  Tensors saved;
  for (const Tensor& input : inputs) saved.push_back(snapshot_of(saved.size(), input));
  saved.push_back(run.path);
  const std::vector<bool> used = derivative->second->inputs_used(run.path);
  Tensors operands(inputs.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    if (used[i]) operands[i] = inputs[i];
  }
  recorded = record_function(derivative->second, operands, recorded, saved);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (recorded[i].defined()) outputs[i] = std::move(recorded[i]);
  }
  return outputs;
}

std::optional<Region::Result> Region::run(std::span<const Tensor> inputs) const {
  FINEGRAD_NOTE_CALLER();
  std::optional<PathSet::Result> run = paths_.run(inputs);
  if (!run) return std::nullopt;
  const Ending& ending = endings_[paths_.outcome(run->outcome).label];
  Tensors outputs = with_histories(std::move(*run), inputs);
  for (const InputView& view : ending.views) {
    const GradMode keeps_its_root(true);
    const Tensor& base = inputs[view.input];
    const Tensor part =
        anchored(base, restride(base, view.layout->sizes, view.layout->strides, view.delta));
    outputs.insert(outputs.begin() + static_cast<int64_t>(view.position),
                   view.detached ? detach(part, *view.detached) : part);
  }
  return Result{ending.label, std::move(outputs)};
}

}  // namespace finegrad::region
