#include "finegrad/region/region.h"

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

}  // namespace

Region::Region(std::span<const Tensor> inputs, const Passes& passes)
    : passes_(passes), paths_(passes) {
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

void Region::weigh(const Path& path, bool has_tape) {
  const int64_t length = std::ssize(path.trace.instructions);
  int64_t work = path.work;
  for (const Layout& input : path.inputs) work += input->numel;
  has_checks_ = has_checks_ || !path.checks.empty();
  is_long_ = is_long_ || length >= kLongPath;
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

Tensors Region::with_histories(PathSet::Result run, std::span<const Tensor> inputs) const {
  Tensors outputs = std::move(run.outputs);
  const auto derivative = derivatives_.find(run.outcome);
  if (derivative == derivatives_.end()) return outputs;
  Tensors recorded(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (paths_.outcome(run.outcome).outputs[i].requires_grad) recorded[i] = outputs[i];
  }
  Tensors saved(inputs.begin(), inputs.end());
  saved.push_back(std::move(run.path));
  recorded = record_function(derivative->second, inputs, recorded, saved);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (recorded[i].defined()) outputs[i] = std::move(recorded[i]);
  }
  return outputs;
}

std::optional<Region::Result> Region::run(std::span<const Tensor> inputs) const {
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
