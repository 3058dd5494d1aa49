// libtorch's half of a call: it turns the outcome of a crossing into tensors, writes and nodes.
#include "finegrad/libtorch/release_abi.h"

#include <torch/csrc/autograd/node.h>

#include "finegrad/libtorch/claim.h"
#include "finegrad/libtorch/memory.h"
#include "finegrad/libtorch/wrap.h"

namespace finegrad::libtorch {
namespace {

namespace autograd = torch::autograd;
using Kind = Origin::Kind;
using Variables = std::vector<at::Tensor>;

// Memory that the tape has saved and that libtorch can change.
class Watch {
 public:
  explicit Watch(const at::Tensor& x)
      : counter_(autograd::impl::version_counter(x)),
        storage_(x.storage()),
        data_(storage_.data()),
        version_(counter_.current_version()),
        shape_(x.sizes()),
        note_read_(claim(x)) {}

  void note_read() const {
    if (note_read_) note_read_();
  }
  bool has_changed() const {
    return counter_.current_version() != version_ || storage_.data() != data_;
  }
  [[noreturn]] void complain() const {
    fail("one of the variables needed for gradient computation has been modified by an inplace ",
         "operation: a tensor of shape ", at::IntArrayRef(shape_), " that a function under ",
         "finegrad::libtorch::wrap used or returned ",
         storage_.data() != data_ ? "has moved and " : "", "is at version ",
         counter_.current_version(), "; expected version ", version_,
         " instead. Change a clone of it.");
  }

 private:
  c10::VariableVersion counter_;
  c10::Storage storage_;
  const void* data_;
  uint32_t version_;
  at::DimVector shape_;
  std::function<void()> note_read_;
};

// What a node needs until a backward pass releases it.
struct Tape {
  std::shared_ptr<Turns> turns;
  std::shared_ptr<Part> part;
  std::shared_ptr<const std::vector<Watch>> watches;
};

class Call {
 public:
  // A backward pass gives the tape that it sweeps, and the edges of that tape's leaves.
  Call(Turns& turns, std::span<const at::Tensor> arguments, const Tape* parent = nullptr,
       std::span<const autograd::Edge> parent_edges = {})
      : turns_(turns), arguments_(arguments), parent_(parent), parent_edges_(parent_edges) {}

  Variables run(const Body& body);

 private:
  Variables results_of(const Body& body);
  void make_bases(Outcome& outcome);
  void attach(const Outcome::Joint& joint);
  void commit(const Outcome::Write& write);
  Watch watch_of(Origin origin) const;
  at::Tensor result_of(const Outcome::Result& result) const;

  Turns& turns_;
  std::span<const at::Tensor> arguments_;
  const Tape* parent_;
  std::span<const autograd::Edge> parent_edges_;
  autograd::edge_list edges_;  // the arguments' histories before any write
  Variables bases_;
  Variables blocks_;  // the first base on each
  std::shared_ptr<std::vector<Watch>> watches_ = std::make_shared<std::vector<Watch>>();
};

class TapeNode final : public autograd::Node {
 public:
  TapeNode(Tape tape, autograd::edge_list edges)
      : autograd::Node(std::move(edges)), tape_(std::move(tape)) {}

  std::string name() const override { return "FinegradBackward"; }
  void will_release_variables() override { keeps_graph_ = false; }
  void release_variables() override {
    Tape spent;
    const std::lock_guard lock(mutex_);
    std::swap(spent, tape_);
  }
  void release_resources() override {
    release_variables();
    autograd::Node::release_resources();
  }

 private:
  Variables apply(Variables&& seeds) override {
    const Tape tape = held_tape();
    std::vector<bool> asked;
    for (size_t i = 0; i < num_outputs(); ++i) asked.push_back(task_should_compute_output(i));
    for (at::Tensor& seed : seeds) {
      if (seed.defined() && !is_plain(seed)) seed = seed.to_dense().clone();
    }
    for (const Watch& watch : *tape.watches) watch.note_read();
    return Call(*tape.turns, seeds, &tape, next_edges()).run([&](std::span<const Tensor> given) {
      for (size_t i = 0; i < tape.watches->size(); ++i) {
        const Watch& watch = (*tape.watches)[i];
        if (watch.has_changed() && tape.part->reads(i, given)) watch.complain();
      }
      return tape.part->sweep(given, asked, keeps_graph_);
    });
  }

  Tape held_tape() {
    const std::lock_guard lock(mutex_);
    if (tape_.part) return tape_;
    fail("Trying to backward through the graph a second time, after the values that a function ",
         "under finegrad::libtorch::wrap saved were freed. Specify retain_graph in the earlier "
         "call.");
  }

  Tape tape_;
  std::atomic<bool> keeps_graph_ = true;
};

Variables Call::run(const Body& body) {
  at::RecordFunction op;
  if (!op.isActive()) return results_of(body);
  const std::vector<c10::IValue> inputs(arguments_.begin(), arguments_.end());
  op.before(kCallName, &inputs, static_cast<int64_t>(at::sequence_number::peek()));
  Variables results = results_of(body);
  op.setOutputs(std::vector<c10::IValue>(results.begin(), results.end()));
  return results;
}

Variables Call::results_of(const Body& body) {
  const Modes callers = callers_modes();
  std::vector<Argument> lent;
  for (const at::Tensor& x : arguments_) {
    Argument& argument = lent.emplace_back(lend(x, lent.size()));
    const bool has_edge = argument.requires_grad && callers.grad_enabled;
    edges_.push_back(has_edge ? autograd::impl::gradient_edge(x) : autograd::Edge());
    if (parent_ == nullptr) continue;
    // A seed's own history matters only to a pass that creates a graph.
    argument.requires_grad = has_edge;
    argument.read_only = "a gradient that backward was given";
  }
  Outcome outcome = cross(turns_, lent, callers, body, parent_ ? parent_->part.get() : nullptr);

  make_bases(outcome);
  for (const Outcome::Joint& joint : outcome.joints) attach(joint);
  for (const Outcome::Write& write : outcome.writes) commit(write);
  // Views share a version, so it is read after all writes.
  for (const Origin origin : outcome.watched) watches_->push_back(watch_of(origin));
  if (outcome.error) std::rethrow_exception(outcome.error);
  Variables results;
  for (const Outcome::Result& result : outcome.results) results.push_back(result_of(result));
  return results;
}

void Call::make_bases(Outcome& outcome) {
  blocks_.resize(outcome.blocks.size());
  for (const Outcome::Base& base : outcome.bases) {
    const Place& place = base.place;
    if (base.memory.kind == Kind::Argument) {
      const at::Tensor& x = arguments_[base.memory.index];
      bases_.push_back(tensor_on(x.storage(), x.scalar_type(), place.layout, x.storage_offset()));
      continue;
    }
    Outcome::Block& block = outcome.blocks[base.memory.index];
    const at::ScalarType type = kScalarTypes[static_cast<int>(block.dtype)];
    at::Tensor& first = blocks_[base.memory.index];
    const at::Tensor& made = bases_.emplace_back(
        tensor_on(first.defined() ? first.storage() : storage_on(std::move(block)), type,
                  place.layout, place.offset));
    if (!first.defined()) {
      first = made;
    } else if (!first.is_inference()) {
      autograd::impl::set_version_counter(made, autograd::impl::version_counter(first));
    }
  }
}

void Call::attach(const Outcome::Joint& joint) {
  autograd::edge_list edges;
  for (const Origin leaf : joint.leaves) {
    edges.push_back(leaf.kind == Kind::Parent ? parent_edges_[leaf.index] : edges_[leaf.index]);
  }
  const auto node = c10::make_intrusive<TapeNode>(
      Tape{turns_.shared_from_this(), joint.part, watches_}, std::move(edges));
  for (const size_t i : joint.bases) {
    autograd::impl::set_gradient_edge(bases_[i], {node, node->add_input_metadata(bases_[i])});
  }
}

// The base is the argument's own memory, so `copy_` moves nothing. It gives the argument, and
// whatever that is a view of, the base's history.
void Call::commit(const Outcome::Write& write) {
  const at::Tensor& x = arguments_[write.argument];
  if (write.base) {
    x.copy_(bases_[*write.base]);
  } else if (!x.is_inference()) {
    autograd::impl::bump_version(x);
  }
}

Watch Call::watch_of(Origin origin) const {
  if (origin.kind == Kind::Parent) return (*parent_->watches)[origin.index];
  return Watch(origin.kind == Kind::Made ? blocks_[origin.index] : arguments_[origin.index]);
}

at::Tensor Call::result_of(const Outcome::Result& result) const {
  if (result.of.kind == Kind::None) return {};
  const bool is_argument = result.of.kind == Kind::Argument;
  at::Tensor x = is_argument ? arguments_[result.of.index] : bases_[result.of.index];
  if (result.is_detached) x = x.detach();
  if (!result.view) return x;
  const Layout& layout = result.view->layout;
  return x.as_strided(as_array(layout->sizes), as_array(layout->strides),
                      result.view->offset + (is_argument ? x.storage_offset() : 0));
}

}  // namespace

Variables call(Turns& turns, std::span<const at::Tensor> arguments, const Body& body) {
  return Call(turns, arguments).run(body);
}

}  // namespace finegrad::libtorch
