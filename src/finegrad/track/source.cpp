#include "finegrad/track/source.h"

#include <algorithm>

#include "finegrad/tape/node_block.h"

namespace finegrad::track {
namespace {

// A storage is described by a view only if that covers it.
std::vector<int64_t> shape_of(const View& view) {
  if (view.layout == nullptr || view.layout->numel != view.storage->size)
    return {view.storage->size};
  return {view.layout->sizes.begin(), view.layout->sizes.end()};
}

Kind kind_made_in(Phase phase) {
  if (phase == Phase::Optimizer) return Kind::Parameter;
  return phase == Phase::Forward ? Kind::Activation : Kind::Gradient;
}

}  // namespace

Source::Watch::~Watch() {
  const std::shared_ptr<Log> log = log_.lock();
  if (!log) return;
  if (observer == source_) source_->flush();
  log->free(id, log->now());
  if (!kept) return;
  for (const Id tensor : kept->tensors) log->free(tensor, log->now());
}

Source::Source(std::shared_ptr<Log> log) : log_(std::move(log)) {}

Source::Watch* Source::watch_of(const Storage& storage) const {
  const auto* successor = dynamic_cast<const Successor*>(storage.lender.get());
  return dynamic_cast<Watch*>((successor != nullptr ? successor->earlier : storage.lender).get());
}

Id Source::find(const Storage& storage) {
  if (const Watch* watch = watch_of(storage)) return watch->belongs_to(log_) ? watch->id : kNone;
  if (!storage.lender && !storage.lent) return kNone;
  const Id lent = lender_of(storage);
  return lent != kNone ? lent : log_->find(storage.data);
}

// Memory that has a lender already is known by its address, and is never seen to die.
Id Source::add(Storage& storage, std::vector<int64_t> shape, bool is_result) {
  const bool can_watch =
      !storage.lent && (!storage.lender || watch_of(storage) == storage.lender.get());
  const Id id = log_->add_tensor(can_watch ? nullptr : storage.data,
                                 {.shape = std::move(shape),
                                  .bytes = storage.size * size_of(storage.dtype),
                                  .dtype = log_->intern(name_of(storage.dtype)),
                                  .device = log_->intern("cpu"),
                                  .kind = is_result ? kind_made_in(phase()) : Kind::Input,
                                  .is_result = is_result});
  if (can_watch && id != kNone) storage.lender = std::make_unique<Watch>(log_, *this, id);
  return id;
}

Id Source::id_of(const View& view) {
  const Id id = find(*view.storage);
  return id != kNone ? id : add(*view.storage, shape_of(view), false);
}

std::vector<Id> Source::contents_of(const View& view) {
  const Watch* watch = watch_of(*view.storage);
  if (watch != nullptr && watch->belongs_to(log_) && watch->kept) {
    std::vector<Id> tensors = watch->kept->tensors;
    std::erase(tensors, kNone);
    return tensors;
  }
  if (view.storage->size == 0) return {};
  // A plain number is an operand in a storage of its own, which no op made.
  if (view.storage->size <= 1 && !view.storage->lent && find(*view.storage) == kNone) return {};
  return {id_of(view)};
}

OpEvent Source::new_op(std::string_view name, Text module) {
  const OpEvent op{.node = next_node_++,
                   .name = log_->intern(name),
                   .module = module,
                   .phase = phase(),
                   .trait = Trait::Native};
  add_maker(op);
  return op;
}

void Source::add_maker(const OpEvent& op) {
  const uint64_t first_node = node_clock.load(std::memory_order_relaxed);
  if (!makers_.empty() && makers_.back().first_node == first_node) makers_.pop_back();
  if (log_->is_recording()) makers_.push_back({first_node, op.node, op.name});
}

const Source::Maker* Source::maker_of(const Node& node) const {
  const auto after = std::ranges::upper_bound(makers_, node.order, {}, &Maker::first_node);
  return after == makers_.begin() ? nullptr : &after[-1];
}

Text Source::backward_name(Text forward) {
  std::string name = log_->text(forward);
  return log_->intern(name.ends_with("_backward") ? name : name + "_backward");
}

void Source::begin(std::string_view op) {
  if (frames_.empty() || frames_.back().is_pass) {
    settle();
    // What a sweep does between its nodes, such as a product that it owed, has no op in forward.
    frames_.push_back({new_op(op, phase() == Phase::Backward ? kNone : running_module())});
  } else {
    ++frames_.back().depth;
  }
  if (reads_.empty() && writes_.empty()) start_ = log_->now();
}

void Source::begin(Pass pass) {
  flush();
  settle();
  frames_.push_back({{.phase = pass == Pass::Backward ? Phase::Backward : Phase::Optimizer}, true});
}

void Source::begin(Node& node, Storage* incoming) {
  flush();
  settle();
  Frame frame{{.phase = Phase::Backward, .trait = Trait::Native}};
  const Maker* maker = maker_of(node);
  frame.op.node = maker == nullptr ? next_node_++ : maker->node;
  frame.op.name = backward_name(maker == nullptr ? log_->intern(node.rule->name) : maker->name);
  add_maker(frame.op);
  const auto saves = saves_.find(node.order);
  if (saves != saves_.end()) frame.packed = saves->second.ids;
  for (const Saved& saved : node.saved()) frame.held.push_back(saved.storage);
  frames_.push_back(std::move(frame));
  start_ = log_->now();
  // A rule may be one kernel, which tells nothing. The steps of a replay tell what each reads.
  if (saves != saves_.end() && saves->second.is_replay) return;
  for (const Saved& saved : node.saved()) {
    if (saved.storage) touch(saved.view(), Touch::Read);
  }
  if (incoming != nullptr && node.payload() == nullptr) {
    touch({incoming, node.layout.get(), 0}, Touch::Read);
  }
}

void Source::end() noexcept {
  flush();
  if (frames_.empty() || --frames_.back().depth > 0) return;
  // Dropping what the frame holds may log frees.
  const Frame ended = std::move(frames_.back());
  frames_.pop_back();
  settle();
}

void Source::refine_shape(const View& view) {
  Watch* watch = watch_of(*view.storage);
  if (watch == nullptr || !watch->lacks_shape || view.layout == nullptr) return;
  if (!view.layout->contiguous || view.layout->numel != view.storage->size) return;
  watch->lacks_shape = false;
  log_->set_size(watch->id, shape_of(view), view.storage->size * size_of(view.dtype()));
}

void Source::touch(const View& view, Touch how) {
  if (!log_->is_recording() || frames_.empty() || frames_.back().is_pass) return;
  Storage& storage = *view.storage;
  if (how == Touch::Offer) return offered_.push_back(view);
  if (how == Touch::Update) return writes_.push_back(id_of(view));
  Id id = find(storage);
  if (id != kNone) refine_shape(view);
  // Some kernels of a sweep fill their buffers unseen, so those first show up when they are read.
  const bool is_scratch =
      phase() == Phase::Backward && !storage.lent && storage.size > 1 && storage.readers == nullptr;
  if (id == kNone && (how == Touch::Write || is_scratch)) {
    writes_.push_back(id = add(storage, shape_of(view), true));
    if (Watch* watch = watch_of(storage)) watch->lacks_shape = view.layout == nullptr;
  } else if (how == Touch::Write) {
    writes_.push_back(id);
  }
  if (how != Touch::Read) return;
  const std::vector<Id> read = contents_of(view);
  reads_.insert(reads_.end(), read.begin(), read.end());
}

void Source::flush() {
  if (reads_.empty() && writes_.empty()) return;
  OpEvent op = frames_.back().op;
  op.start = start_;
  op.end = start_ = log_->now();
  emit(op);
}

void Source::emit(OpEvent op) {
  for (Frame& frame : frames_) {
    for (size_t i = 0; i < reads_.size() && !frame.packed.empty(); ++i) {
      while (const auto save = frame.packed.extract(reads_[i])) log_->unpack(save.mapped());
    }
  }
  log_->add_op(op, reads_, writes_);
  reads_.clear();
  writes_.clear();
}

void Source::made(Node& node) {
  if (node.saved_count != 0 && log_->is_recording()) unsettled_.emplace_back(&node);
}

void Source::note_saves(Node& node) {
  const Maker* maker = maker_of(node);
  const bool is_replay = follows_replay_ && node.payload() != nullptr;
  Saves& saves = saves_[node.order] = {.is_replay = is_replay};
  for (const Saved& saved : node.saved()) {
    if (!saved.storage) continue;
    for (const Id tensor : contents_of(saved.view())) {
      const auto steps = is_replay ? steps_.find(tensor) : steps_.end();
      uint64_t saver = maker == nullptr ? 0 : maker->node;
      if (steps != steps_.end()) saver = steps->second.back().node;
      // PyTorch's hooks never see these saves, so to offloading they are as if another hook's.
      saves.ids.emplace(tensor, log_->save(tensor, saver, /*is_hooked=*/true));
    }
  }
}

void Source::settle() noexcept {
  for (const Ref<Node>& node : std::exchange(unsettled_, {})) note_saves(*node);
  follows_replay_ = false;
}

}  // namespace finegrad::track
