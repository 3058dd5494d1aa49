// The trace's buffers are: a stand-in for each input; as many again for the inputs' real storages,
// which no instruction names in the end; then what the call made.
#include "finegrad/region/path_recorder.h"

#include "finegrad/autograd/grad.h"
#include "finegrad/autograd/history.h"

namespace finegrad::region {
namespace {

constinit thread_local int64_t attempts = 0;

constexpr std::string_view kOutside = "it reads an input in a way that a dense copy cannot serve";

// One node for all results would hide that part of the gradient from whoever asks for the
// earlier's.
constexpr std::string_view kDependent = "one of its results may be computed from another";

Window memory_window(const Tensor& x) { return {&x.storage(), x.layout(), x.offset()}; }

// Which window holds a view, and where.
std::optional<std::pair<size_t, Placement>> locate(std::span<const Window> windows,
                                                   const void* owner, const Layout& layout,
                                                   int64_t offset, bool shifted) {
  for (size_t i = 0; i < windows.size(); ++i) {
    if (auto placement = windows[i].place(owner, layout, offset, shifted)) return {{i, *placement}};
  }
  return std::nullopt;
}

// Leads the new nodes' edges and saved values to the stand-ins, until the end of a scope.
class Detour {
 public:
  Detour(std::span<const Tensor> inputs, std::span<const Window> memory,
         std::span<const Tensor> stand_ins)
      : memory_(memory), stand_ins_(stand_ins), reached_(inputs.size()) {
    for (const Tensor& input : inputs) {
      const Edge edge = input.edge();
      gradients_.emplace_back(edge.node.get(), edge.layout, edge.offset);
    }
  }
  Detour(const Detour&) = delete;
  Detour& operator=(const Detour&) = delete;
  ~Detour() {
    for (auto& [edge, original] : edges_) *edge = std::move(original);
    for (const auto& [slot, original] : slots_) hold(*slot, original);
  }

  // Each is false if it cannot be done.
  bool lead(Edge& edge) {
    const std::optional<Target> target =
        find(gradients_, edge.node.get(), edge.layout, edge.offset);
    if (!target) return false;
    reached_[target->input] = true;
    edges_.emplace_back(&edge, std::exchange(edge, target->view.edge()));
    return true;
  }
  bool lead(Saved& slot) {
    const std::optional<Target> target =
        find(memory_, slot.storage.get(), slot.layout, slot.offset);
    if (!target) return false;
    slots_.emplace_back(&slot, Tensor(Root::make(slot.storage), slot.layout, slot.offset));
    hold(slot, target->view);
    return true;
  }

  bool reaches(size_t input) const { return reached_[input]; }

 private:
  struct Target {
    size_t input;
    Tensor view;  // of its stand-in
  };

  static void hold(Saved& slot, const Tensor& values) {
    slot.clear();
    slot.hold(&values.storage(), values.layout(), values.offset());
  }

  std::optional<Target> find(std::span<const Window> windows, const void* owner,
                             const Layout& layout, int64_t offset) const {
    const int64_t moved = layout->shift.value();
    const auto found =
        locate(windows, owner, layout, offset - moved, static_cast<bool>(layout->shift.amount));
    if (!found) return std::nullopt;
    const auto& [input, place] = *found;
    return Target{input, {Ref(&stand_ins_[input].root()), place.layout, place.offset + moved}};
  }

  std::span<const Window> memory_;
  std::vector<Window> gradients_;
  std::span<const Tensor> stand_ins_;
  std::vector<bool> reached_;
  std::vector<std::pair<Edge*, Edge>> edges_;
  std::vector<std::pair<Saved*, Tensor>> slots_;
};

}  // namespace

PathWatch::PathWatch() : attempts_before_(attempts) {}
bool PathWatch::saw_an_attempt() const { return attempts != attempts_before_; }

bool are_apart(std::span<const Tensor> inputs) {
  std::vector<Window> windows;
  for (const Tensor& input : inputs) {
    if (input.layout()->may_overlap() || input.layout()->shift.amount) return false;
    const Window window = memory_window(input);
    if (std::ranges::any_of(windows, [&](const Window& other) { return window.meets(other); })) {
      return false;
    }
    windows.push_back(window);
  }
  return true;
}

PathRecorder::Attempt::Attempt() {
  ++attempts;
  refuse_replay("a region in it took a path that had not been recorded");
}

PathRecorder::PathRecorder(std::span<const Tensor> inputs) : inputs_(inputs.begin(), inputs.end()) {
  for (const Tensor& input : inputs) {
    const Layout& layout = windows_.emplace_back(memory_window(input)).dense();
    const Tensor stand_in(Root::make(Storage::allocate(input.dtype(), layout->numel)), layout);
    traced_.declare(stand_in.storage(), TraceBuffer::Origin::Input);
    stand_ins_.push_back(input.requires_grad() ? make_leaf(stand_in) : stand_in);
  }
  for (const Tensor& input : inputs) traced_.declare(input.storage(), TraceBuffer::Origin::Input);
  horizon_ = Node::now();
}

InputView PathRecorder::as_view(const Tensor& result, size_t position) {
  const auto found = locate(windows_, &result.storage(), result.layout(), result.offset(), false);
  const size_t index = found ? found->first : 0;
  const Tensor& input = inputs_[index];
  const bool is_detached = &result.root() != &input.root();
  if (!found || result.layout()->shift.amount || (is_detached && result.requires_grad())) {
    traced_.refuse("it returns a view of an input that a tensor has chosen, or with a new history");
  }
  return {position, index, result.layout(), result.offset() - input.offset(),
          is_detached ? std::optional(result.root().kind) : std::nullopt};
}

void PathRecorder::check_outputs(std::span<const Tensor> outputs) {
  for (const Tensor& output : outputs) {
    const auto shares = [&](const Tensor& other) {
      return &other != &output && &other.storage() == &output.storage();
    };
    if (std::ranges::any_of(outputs, shares)) {
      traced_.refuse("its results share memory");
    } else if (output.layout()->shift.amount || output.layout()->may_overlap() ||
               output.root().kind != Root::Kind::Ordinary) {
      traced_.refuse("it returns a view that is expanded, or that a tensor has chosen");
    } else if (output.requires_grad() && (!grad_enabled_ || output.root().node->is_leaf())) {
      traced_.refuse("it turns gradients on for a result");
    }
  }
}

void PathRecorder::restate_accesses() {
  Trace& trace = traced_.trace();
  const size_t count = inputs_.size();
  const auto is_input = [&](const Access& access) { return is_real(access.buffer); };
  for (const Instruction& instruction : trace.instructions) {
    if (std::ranges::any_of(trace.outputs(instruction), is_input)) {
      return traced_.refuse("it writes to an input");
    }
    if (instruction.kind == Kind::Call && trace.routines[instruction.detail]->has_effects()) {
      return traced_.refuse("it draws random numbers");
    }
  }
  for (Access& access : trace.accesses) {
    if (!is_input(access)) continue;
    const auto found = locate(windows_, &inputs_[access.buffer - count].storage(), access.layout,
                              access.offset, access.shift != kNoId);
    if (!found) return traced_.refuse(kOutside);
    access.buffer = static_cast<Id>(found->first);
    access.layout = found->second.layout;
    access.offset = found->second.offset;
  }
}

std::optional<PathTape> PathRecorder::cut_tape(std::span<const Tensor> outputs) {
  std::vector<Tensor> results;
  std::vector<size_t> positions;
  std::vector<Placement> placements;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].requires_grad()) continue;
    results.push_back(outputs[i]);
    positions.push_back(i);
    placements.push_back({outputs[i].layout(), outputs[i].edge().offset});
  }
  if (results.empty()) return std::nullopt;

  const auto is_result = [&](const Node* node) {
    return std::ranges::any_of(results,
                               [&](const Tensor& x) { return x.root().node.get() == node; });
  };
  const History history(results, horizon_);
  Detour detour(inputs_, windows_, stand_ins_);
  for (const History::Entry& entry : history.entries()) {
    if (entry.node->order < horizon_) continue;
    for (Edge& edge : entry.node->edges()) {
      if (!edge.node) continue;
      if (is_result(edge.node.get())) traced_.refuse(kDependent);
      if (edge.node->order < horizon_ && !detour.lead(edge)) traced_.refuse(kOutside);
    }
    for (Saved& slot : entry.node->saved()) {
      const bool is_input = slot.storage && is_real(traced_.buffer_of(*slot.storage));
      if (is_input && !detour.lead(slot)) traced_.refuse(kOutside);
    }
  }
  std::vector<size_t> reached;
  std::vector<Ref<Node>> sources;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (!detour.reaches(i)) continue;
    reached.push_back(i);
    sources.push_back(stand_ins_[i].root().node);
  }
  if (sources.empty()) traced_.refuse("a result requires grad, but not through any input");
  if (!refusal().empty()) return std::nullopt;
  return PathTape{{results, sources, horizon_, traced_}, reached, positions, placements};
}

std::optional<RecordedPath> PathRecorder::finish(std::span<const Tensor> results) {
  traced_.stop();
  RecordedPath path;
  for (size_t i = 0; i < results.size(); ++i) {
    if (is_real(traced_.buffer_of(results[i].storage()))) {
      path.views.push_back(as_view(results[i], i));
    } else {
      path.outputs.push_back(results[i]);
    }
  }
  check_outputs(path.outputs);
  if (refusal().empty()) restate_accesses();
  if (refusal().empty()) path.tape = cut_tape(path.outputs);
  const auto has_history = [&](const InputView& x) { return results[x.position].requires_grad(); };
  if (path.tape && std::ranges::any_of(path.views, has_history)) traced_.refuse(kDependent);
  if (!refusal().empty()) return std::nullopt;
  for (const Window& window : windows_) path.inputs.push_back(window.dense());
  for (const Tensor& x : path.outputs) path.buffers.push_back(traced_.buffer_of(x.storage()));
  path.trace = std::move(traced_.trace());
  return path;
}

}  // namespace finegrad::region
