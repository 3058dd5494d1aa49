// Logs the run of a program step by step, with the blocks of its arena as tensors.
#include <algorithm>

#include "finegrad/plan/usage.h"
#include "finegrad/track/source.h"

namespace finegrad::track {
namespace {

using plan::Usage;
using How = Usage::Use::How;

constexpr size_t kMostOpsNamed = 4;

// A fused step is named after its last few ops.
std::string name_of(const plan::Program& program, const plan::LoopStep& step) {
  std::vector<std::string_view> ops;
  for (const plan::Formula::Term& term : program.formulas[step.loop->formula].terms) {
    if (term.kind != finegrad::Kind::Map) {
      ops.emplace_back(term.kind == finegrad::Kind::Index ? "index" : "check");
    } else if (term.op != Op::Copy) {
      ops.push_back(info(term.op).name);
    }
  }
  if (step.loop->write != Write::Store) ops.emplace_back("accumulate");
  std::string name = ops.empty() ? "copy" : ops.size() > kMostOpsNamed ? "..." : "";
  for (const std::string_view op : std::span(ops).last(std::min(ops.size(), kMostOpsNamed))) {
    name.append(name.empty() ? "" : "+").append(op);
  }
  return name;
}
std::string name_of(const plan::Program&, const plan::ScalarStep&) { return "scalars"; }
std::string name_of(const plan::Program&, const plan::ProductStep&) { return "matmul"; }
std::string name_of(const plan::Program&, const plan::CallStep& step) {
  return std::string(step.routine->name());
}

}  // namespace

class Source::Replay {
 public:
  Replay(Source& source, const ObservedRun& run)
      : source_(source),
        log_(*source.log_),
        run_(run),
        usage_(*run.program.usage),
        tensors_(usage_.blocks.size(), kNone),
        is_backward_(source.phase() == Phase::Backward) {
    for (const std::byte* data : run.inputs) {
      const auto input = std::ranges::find(source.offered_, data, &View::data);
      inputs_.push_back(input == source.offered_.end() ? View() : *input);
    }
  }

  void log_steps() {
    for (size_t step = 0; step < run_.program.steps.size(); ++step) log_step(step);
    // A program may also copy an input or a constant to an output, in no step at all.
    source_.start_ = log_.now();
    for (const Ref<Storage>& output : run_.outputs) {
      if (source_.find(*output) == kNone) source_.touch({output.get()}, Touch::Write);
    }
    keep_arena();
    source_.flush();
  }

 private:
  Kind kind() const { return is_backward_ ? Kind::Gradient : Kind::Activation; }

  Id tensor_of(Id index) {
    const Usage::Block& block = usage_.blocks[index];
    if (tensors_[index] != kNone) return tensors_[index];
    std::vector<int64_t> shape(block.shape.begin(), block.shape.end());
    if (block.output == kNoId) {
      return tensors_[index] = log_.add_tensor(
                 nullptr, {std::move(shape), block.size * size_of(block.dtype),
                           log_.intern(name_of(block.dtype)), log_.intern("cpu"), kind(), true});
    }
    Storage& output = *run_.outputs[block.output];
    if (const Id known = source_.find(output); known != kNone) return tensors_[index] = known;
    if (block.size != output.size) shape = {output.size};
    return tensors_[index] = source_.add(output, std::move(shape), true);
  }

  // An input of a backward may be the arena of its forward.
  Id input_of(const Usage::Use& use) {
    const View& input = inputs_[use.what];
    if (input.storage == nullptr) return kNone;
    const Watch* watch = source_.watch_of(*input.storage);
    if (watch == nullptr || !watch->belongs_to(source_.log_) || !watch->kept)
      return source_.id_of(input);
    const auto& kept = watch->kept->usage->kept;
    const auto value = std::ranges::lower_bound(kept, std::pair(use.bytes, Id{0}));
    return value == kept.end() || value->first != use.bytes ? kNone
                                                            : watch->kept->tensors[value->second];
  }

  // A derivative reads only what its own op read or made, and is a step of the same kind.
  const Step* forward_of(size_t kind) const {
    for (const Id tensor : source_.reads_) {
      const auto steps = source_.steps_.find(tensor);
      if (steps == source_.steps_.end()) continue;
      const auto step = std::ranges::find(steps->second, kind, &Step::kind);
      if (step != steps->second.end()) return &*step;
    }
    return nullptr;
  }

  void note_forward(const OpEvent& op, size_t kind) {
    for (const std::vector<Id>* touched : {&source_.reads_, &source_.writes_}) {
      for (const Id tensor : *touched) {
        std::vector<Step>& steps = source_.steps_[tensor];
        std::erase_if(steps, [&](const Step& step) { return step.kind == kind; });
        steps.push_back({kind, op.node, op.name});
      }
    }
  }

  void log_step(size_t index) {
    const plan::Step& step = run_.program.steps[index];
    for (const Usage::Use& use : usage_.of(index)) {
      const Id tensor = use.how == How::ReadInput ? input_of(use) : tensor_of(use.what);
      if (tensor != kNone)
        (use.how == How::Write ? source_.writes_ : source_.reads_).push_back(tensor);
    }
    const std::string name =
        std::visit([&](const auto& work) { return name_of(run_.program, work); }, step.work);
    OpEvent op{.start = log_.time_of(run_.times[index]),
               .end = log_.time_of(run_.times[index + 1]),
               .node = source_.next_node_++,
               .name = log_.intern(name),
               .phase = source_.phase(),
               .trait = Trait::Native};
    if (!is_backward_) {
      op.module = source_.module_at(step.place);
      note_forward(op, step.work.index());
    } else if (const Step* forward = forward_of(step.work.index())) {
      op.node = forward->node;
      op.name = source_.backward_name(forward->name);
    }
    source_.emit(op);
    for (const Usage::Use& use : usage_.of(index)) {
      if (use.how == How::ReadInput) continue;
      const Usage::Block& block = usage_.blocks[use.what];
      if (block.last_step != index || block.kept || block.output != kNoId) continue;
      log_.free(std::exchange(tensors_[use.what], kNone), op.end);
    }
  }

  // The kept blocks die with the arena. So does the room that the others had, which is a tensor too
  // if a backward will hold on to it.
  void keep_arena() {
    if (is_backward_ && usage_.kept.empty()) return;
    int64_t spare = run_.arena.size;
    for (size_t index = 0; index < tensors_.size(); ++index) {
      const Usage::Block& block = usage_.blocks[index];
      if (block.output != kNoId) tensors_[index] = kNone;
      if (tensors_[index] != kNone) spare -= block.size * size_of(block.dtype);
    }
    spare = std::max<int64_t>(spare, 0);
    const Id room = log_.add_tensor(
        nullptr, {{spare}, spare, log_.intern("uint8"), log_.intern("cpu"), kind(), true});
    log_.set_name(room, "spare room of a replay");
    source_.writes_.push_back(room);
    auto watch = std::make_unique<Watch>(source_.log_, source_, room);
    watch->kept = std::make_unique<Kept>(Kept{run_.program.usage, std::move(tensors_)});
    run_.arena.lender = std::move(watch);
  }

  Source& source_;
  Log& log_;
  const ObservedRun& run_;
  const Usage& usage_;
  std::vector<Id> tensors_;  // by block
  std::vector<View> inputs_;
  bool is_backward_;
};

void Source::ran(const ObservedRun& run) {
  flush();
  if (log_->is_recording() && !frames_.empty()) Replay(*this, run).log_steps();
  offered_.clear();
  follows_replay_ = phase() == Phase::Forward;
}

}  // namespace finegrad::track
