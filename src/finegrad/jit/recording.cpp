// Works out, from the tensors that a traced call leaves, what its plan must compute and keep.
#include <unordered_map>

#include "finegrad/autograd/view_set.h"
#include "finegrad/jit/call_plan.h"
#include "finegrad/plan/compile.h"

namespace finegrad {
namespace {

// An input as it was when the call began.
struct Entry {
  Tensor tensor;
  Ref<Node> node;
  uint32_t version;
};

class PlanMaker {
 public:
  PlanMaker(Recorder& traced, const std::vector<Entry>& entries, uint64_t horizon,
            ReplayOptions options)
      : traced_(traced), entries_(entries), horizon_(horizon), plan_(std::make_shared<CallPlan>()) {
    plan_->options = std::move(options);
    request_.first_output = plan::kFirstInput + static_cast<Id>(entries.size());
  }

  std::shared_ptr<CallPlan> make(std::span<const Tensor> outputs) {
    for (Id i = 0; i < entries_.size(); ++i) add_input(i);
    for (const Tensor& output : outputs) add_output(output);
    std::vector<TapeImage> images;
    const std::vector<Component> parts = components(histories_, horizon_, input_views_);
    for (const Component& component : parts) images.push_back(add_part(component));
    if (has_doubtful_gradient(histories_, outputs))
      traced_.refuse("it returns a view and what it computed from that view, across a write");
    if (!traced_.refusal().empty()) return nullptr;

    std::vector<std::vector<ReplayedBackward::SavedBuffer>> saved;
    for (size_t i = 0; i < images.size(); ++i) saved.push_back(locate(images[i], plan_->parts[i]));
    plan_->program =
        plan::compile(std::move(traced_.trace()), std::move(request_), plan_->options.passes);

    const plan::Location* kept = plan_->program->kept.data();
    for (size_t i = 0; i < images.size(); ++i) {
      for (ReplayedBackward::SavedBuffer& buffer : saved[i]) {
        if (buffer.in_arena) buffer.location = *kept++;
      }
      CallPlan::Part& part = plan_->parts[i];
      std::vector<Layout> layouts;
      for (const Id input : part.inputs) layouts.push_back(plan_->inputs[input].layout);
      part.backward = std::make_shared<ReplayedBackward>(std::move(images[i]), std::move(saved[i]),
                                                         std::move(layouts), plan_->options);
      fold(parts[i], part);
    }
    return plan_;
  }

 private:
  // The number of a storage, which becomes an output of the program unless it is an input's.
  Id storage_of(const Storage& storage) {
    const Id buffer = traced_.buffer_of(storage);
    return buffer < entries_.size() ? buffer : output_of(buffer);
  }

  Id output_of(Id buffer) {
    const auto [entry, fresh] =
        outputs_.try_emplace(buffer, static_cast<Id>(entries_.size() + request_.outputs.size()));
    if (fresh) request_.outputs.push_back(buffer);
    return entry->second;
  }

  Id add_root(Root& root, Id storage, bool with_history) {
    CallPlan::RootRecord record{storage, root.kind};
    if (with_history) {
      if (root.node->is_leaf()) traced_.refuse("it returns a new leaf that requires grad");
      record.start = -root.origin;
      record.size = root.node->size;
      histories_.emplace_back(Ref(&root), Layout::contiguous({record.size}), record.start);
      history_roots_.push_back(static_cast<Id>(plan_->roots.size()));
    }
    plan_->roots.push_back(record);
    return static_cast<Id>(plan_->roots.size() - 1);
  }

  void add_input(Id index) {
    const auto& [tensor, node, version] = entries_[index];
    CallPlan::Input input{tensor.dtype(), tensor.layout(), static_cast<bool>(node),
                          node && node->is_read_only()};
    if (tensor.storage().version != version) {
      if (tensor.layout()->may_overlap())
        traced_.refuse("it writes to an input whose elements overlap");
      input.written = add_root(tensor.root(), output_of(index), tensor.root().node != node);
    }
    plan_->inputs.push_back(input);
    request_.inputs.push_back({{plan::kFirstInput + index}});
    roots_[&tensor.root()] = index;
    if (node) sources_[node.get()] = index;
  }

  void add_output(const Tensor& tensor) {
    Root& root = tensor.root();
    const auto [entry, fresh] = roots_.try_emplace(&root, 0);
    if (fresh) {
      entry->second = static_cast<Id>(entries_.size()) +
                      add_root(root, storage_of(*root.storage), static_cast<bool>(root.node));
    }
    if (tensor.lineage() && sources_.contains(root.node.get())) input_views_.push_back(tensor);
    const LayoutData& layout = *tensor.layout();
    plan_->outputs.push_back({entry->second,
                              layout.shift.amount ? storage_of(*layout.shift.amount) : kNoId,
                              Layout(layout.sizes, layout.strides),
                              tensor.offset() - layout.shift.value(), tensor.lineage()});
  }

  TapeImage add_part(const Component& component) {
    CallPlan::Part& part = plan_->parts.emplace_back();
    std::vector<Ref<Node>> sources;
    for (const Ref<Node>& leaf : component.leaves) {
      const auto input = sources_.find(leaf.get());
      if (input == sources_.end()) continue;
      sources.push_back(leaf);
      part.inputs.push_back(input->second);
    }
    if (sources.empty()) traced_.refuse("a result requires grad, but not through any input");
    Tensors outputs;
    for (const size_t output : component.outputs) {
      outputs.push_back(histories_[output]);
      part.roots.push_back(history_roots_[output]);
    }
    return {outputs, sources, horizon_, traced_};
  }

  void fold(const Component& component, CallPlan::Part& part) {
    for (size_t i = 0; i < component.outputs.size(); ++i) {
      auto fold = std::make_shared<FoldedReplay>();
      fold->backward = part.backward;
      fold->level = component.levels[i];
      fold->position = i;
      part.folds.push_back(std::move(fold));
    }
    for (const size_t passed : component.passed) {
      const Tensor& view = input_views_[passed];
      const auto operand = std::ranges::find(part.inputs, sources_.at(view.root().node.get()));
      part.folds[0]->uses.push_back(
          {static_cast<size_t>(operand - part.inputs.begin()), view.lineage()});
    }
  }

  bool is_written(Id buffer) {
    Trace& trace = traced_.trace();
    if (written_.empty()) {
      written_.resize(trace.buffers.size());
      for (const Instruction& instruction : trace.instructions) {
        for (const Access& access : trace.outputs(instruction)) written_[access.buffer] = true;
      }
    }
    return written_[buffer];
  }

  // Those in the arena get their locations once the program is compiled.
  std::vector<ReplayedBackward::SavedBuffer> locate(const TapeImage& image, CallPlan::Part& part) {
    const Trace& trace = traced_.trace();
    std::vector<ReplayedBackward::SavedBuffer> located;
    for (const Id id : image.buffers()) {
      const TraceBuffer& buffer = trace.buffers[id];
      ReplayedBackward::SavedBuffer saved{buffer.dtype, buffer.size, {}};
      if (const auto output = outputs_.find(id); output != outputs_.end() || id < entries_.size()) {
        part.saved.push_back(output != outputs_.end() ? output->second : id);
        saved.location.base = static_cast<Id>(part.saved.size());
      } else if (buffer.origin == TraceBuffer::Origin::Constant && !is_written(id)) {
        const auto first = trace.constants.begin() + buffer.index;
        saved.constant.emplace(first, first + buffer.size * size_of(buffer.dtype));
      } else {
        saved.in_arena = true;
        request_.kept.push_back(id);
      }
      located.push_back(std::move(saved));
    }
    return located;
  }

  Recorder& traced_;
  const std::vector<Entry>& entries_;
  uint64_t horizon_;
  std::shared_ptr<CallPlan> plan_;
  plan::Request request_;
  std::unordered_map<Id, Id> outputs_;
  std::unordered_map<const Root*, Id> roots_;
  std::unordered_map<const Node*, Id> sources_;
  Tensors histories_;  // all of each root that has one
  std::vector<Id> history_roots_;
  Tensors input_views_;  // among the outputs
  std::vector<bool> written_;
};

}  // namespace

struct Recording::State {
  Recorder traced;
  std::vector<Entry> entries;
  uint64_t horizon = Node::now();
};

Recording::Recording(std::span<const Tensor> inputs) : state_(std::make_unique<State>()) {
  Recorder& traced = state_->traced;
  for (const Tensor& input : inputs) {
    const Root& root = input.root();
    if (traced.knows(input.storage()) || input.offset() != 0 || root.origin != 0 ||
        input.storage().size != input.layout()->extent ||
        (root.node && root.node->size != input.storage().size)) {
      traced.refuse("one of its inputs shares its storage with other tensors");
    }
    traced.declare(input.storage(), TraceBuffer::Origin::Input);
    state_->entries.push_back({input, root.node, input.storage().version});
  }
}

Recording::~Recording() = default;

std::shared_ptr<Replayer> Recording::finish(std::span<const Tensor> outputs,
                                            ReplayOptions options) {
  state_->traced.stop();
  const std::vector<Entry> entries = std::move(state_->entries);
  if (!refusal().empty()) return nullptr;
  return PlanMaker(state_->traced, entries, state_->horizon, std::move(options)).make(outputs);
}

const std::string& Recording::refusal() const { return state_->traced.refusal(); }

}  // namespace finegrad
