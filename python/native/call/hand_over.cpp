// Turns a call's native objects into torch tensors with the same memory, aliasing and history.
//
// Each root is exported once, and the objects on it become views of that tensor outside the
// autograd node, where PyTorch lets them be written.
#include <unordered_map>

#include "finegrad/ops/views.h"
#include "native/call/encoded.h"
#include "native/call/members.h"
#include "native/call/state.h"

namespace finegrad::python {
namespace {

struct Member {
  nb::object object;
  Tensor value;
};

// The live objects on one root.
struct Group {
  std::vector<Member> members;
  Tensor whole;                    // what `real` holds
  const Member* exact = nullptr;   // the object that is `whole` itself, if one is
  const Import* import = nullptr;  // if `real` derives from an imported tensor
  nb::object real;

  Root& root() const { return members.front().value.root(); }
};

// The import that the root is, or whose memory it views without history.
const Import* import_behind(const Root& root) {
  const Import* import = import_of(*root.storage);
  if (import == nullptr || import->is_copy()) return nullptr;
  return !root.node || &import->value.root() == &root ? import : nullptr;
}

// Every element of the storage that has a place in the root's gradient.
Tensor flat_view(Root& root) {
  int64_t begin = 0;
  int64_t end = root.storage->size;
  if (root.node) {
    begin = std::max(begin, -root.origin);
    end = std::min(end, root.node->size - root.origin);
  }
  return {Ref(&root), Layout::contiguous({end - begin}), begin};
}

// A body that goes on may ask where a view lies in its storage, so it gets all of that.
void choose_whole(Group& group, bool body_continues) {
  const Tensor flat = flat_view(group.root());
  int fitness = 0;
  for (const Member& member : group.members) {
    const Tensor& value = member.value;
    const bool covers = value.layout()->dense && value.numel() == flat.numel();
    const bool suffices = covers || value.numel() == 0 || !body_continues;
    int found = covers ? 1 + int{value.lineage() == 0} : int{suffices && group.members.size() == 1};
    if (is_inner_leaf(value)) found = 3;
    if (found > fitness) group.exact = &member;
    fitness = std::max(fitness, found);
  }
  group.whole = group.exact != nullptr ? group.exact->value : flat;
}

nb::object view_of(nb::handle base, int64_t base_offset, const Tensor& value) {
  const auto start = nb::cast<int64_t>(call_method(base, FINEGRAD_NAME("storage_offset")));
  const int64_t delta = value.numel() == 0 ? 0 : value.offset() - base_offset;
  return base.attr(FINEGRAD_NAME("as_strided"))(tuple_of(value.shape()), tuple_of(value.strides()),
                                                start + delta);
}

// The imported tensor as the root sees it: with its history, or without in one of three ways.
nb::object as_seen_by(const Root& root, const Import& import) {
  if (&root == &import.value.root() || root.kind == Root::Kind::NoGradView) return import.real;
  if (root.kind == Root::Kind::Unversioned) return import.real.attr("data");
  return call_method(import.real, FINEGRAD_NAME("detach"));
}

class Handover {
 public:
  Handover(State& state, bool body_continues) : state_(state), body_continues_(body_continues) {
    state_.handing_over = std::this_thread::get_id();
  }
  Handover(const Handover&) = delete;
  Handover& operator=(const Handover&) = delete;

  // After an error, the objects that have no torch tensor yet get their values back.
  ~Handover() {
    for (Group& group : groups_) {
      for (Member& member : group.members) {
        NativeTensor* object = as_native(member.object.ptr());
        if (object->real == nullptr) object->value = std::move(member.value);
      }
    }
    state_.imports.clear();
    state_.handing_over = {};
  }

  void run() {
    collect();
    const Quiet quiet;
    // A leaf's gradient is one more object, and may be a leaf itself.
    while (!inner_leaves_.empty()) {
      const Tensor leaf = std::move(inner_leaves_.back());
      inner_leaves_.pop_back();
      adopt_leaf(leaf);
    }
    check_imports();
    std::optional<TorchGradMode> recording;
    if (has_history_) recording.emplace(true);
    export_roots();
    write_back();
    watch_saved();
    for (Group& group : groups_) retire(group);
    for (const auto& [leaf, gradient] : gradients_) {
      leaf.attr("grad") = nb::handle(unwrapped(gradient.ptr()));
    }
    while (state_.encoded.first() != nullptr) decode(state_.encoded.first());
  }

 private:
  // Takes every value before PyTorch first releases the GIL, so that no other thread uses one.
  void collect() {
    for (NativeTensor* object = state_.live.first(); object != nullptr; object = object->next) {
      if (object->real == nullptr) take(object);
    }
    for (Import& import : state_.imports.all()) retire(as_native(import.object.ptr()));
  }

  void take(NativeTensor* object) {
    Tensor value = std::exchange(object->value, {});
    const size_t position = positions_.try_emplace(&value.root(), groups_.size()).first->second;
    if (position == groups_.size()) groups_.emplace_back();
    has_history_ |= value.requires_grad();
    if (is_inner_leaf(value)) inner_leaves_.push_back(value);
    groups_[position].members.push_back({nb::borrow(as_object(object)), std::move(value)});
  }

  // A leaf that the body made becomes a leaf of PyTorch's, and an input of the nodes to come.
  void adopt_leaf(const Tensor& value) {
    Node* node = value.root().node.get();
    if (!leaves_.try_emplace(node).second) return;
    auto source = std::make_shared<Source>();
    source->real = export_tensor(value).attr("requires_grad_")();
    if (const Tensor& gradient = as_leaf(node)->grad; gradient.defined()) {
      take(as_native(gradients_.emplace_back(source->real, wrapped(gradient)).second.ptr()));
    }
    leaves_[node] = std::move(source);
  }

  void check_imports() {
    for (Import& import : state_.imports.all()) {
      has_history_ |= import.recorded;
      if (import.is_copy() && import.value.storage().version != 0) {
        fail("in-place write: expected a tensor whose elements do not overlap, got an expanded ",
             "one that requires a gradient; clone it before the call");
      }
      // Another thread, or code that the doors do not see, has written to it.
      if (version_of(import.real) == import.version) continue;
      overwritten_.push_back(&import);
      if (import.source && import.source->snapshot) import.source->real.reset();
    }
  }

  void export_roots() {
    std::vector<Tensor> outputs;
    std::vector<nb::object*> places;
    for (Group& group : groups_) {
      group.import = import_behind(group.root());
      if (group.import != nullptr) continue;
      choose_whole(group, body_continues_);
      if (is_inner_leaf(group.whole)) {
        group.real = leaves_[group.root().node.get()]->real;
      } else if (group.whole.requires_grad()) {
        outputs.push_back(group.whole);
        places.push_back(&group.real);
      } else {
        group.real = export_tensor(group.whole);
      }
    }
    for (auto& [node, source] : leaves_) node->extras->payload = source;
    for (const Import& import : state_.imports.all()) {
      if (import.recorded) outputs.push_back(import.value);
    }
    if (outputs.empty()) return;
    histories_ = attach(outputs, watches_, state_.origin);
    if (body_continues_) {
      if (!state_.pasts) state_.pasts = pytorch.module.attr("Pasts")();
      for (const nb::object& output : histories_) state_.pasts.attr("add_node")(nodes_, output);
    }
    for (size_t i = 0; i < places.size(); ++i) *places[i] = histories_[i];
    histories_.erase(histories_.begin(), histories_.begin() + std::ssize(places));
  }

  // The values are in place already: the copy gives the tensor, and its base, the new history.
  void write_back() {
    size_t next = 0;
    for (const Import& import : state_.imports.all()) {
      if (import.recorded) {
        import.real.attr(FINEGRAD_NAME("copy_"))(histories_[next++]);
      } else if (import.versioned) {
        pytorch.increment_version(nb::make_tuple(import.real));
      }
    }
  }

  void watch_saved() {
    if (state_.inherited) *watches_ = *state_.inherited;
    for (const Import& import : state_.imports.all()) {
      if (import.storage->readers == nullptr) continue;
      const bool is_stale = std::ranges::find(overwritten_, &import) != overwritten_.end();
      const bool is_current = !is_stale && state_.imports.any_written();
      watches_->push_back({import.storage, import.loan().alias,
                           is_current ? version_of(import.real) : import.version});
    }
    for (const Group& group : groups_) {
      const Root& root = group.root();
      if (!group.real || root.storage->readers == nullptr) continue;
      if (root.kind == Root::Kind::Unversioned) continue;
      watches_->push_back(
          {root.storage, call_method(group.real, FINEGRAD_NAME("detach")), version_of(group.real)});
    }
  }

  void retire(Group& group) {
    const Ref<Root> root(&group.root());
    std::optional<TorchGradMode> grad_mode;
    if (group.import != nullptr) {
      group.real = as_seen_by(*root, *group.import);
      if (root->kind == Root::Kind::NoGradView) grad_mode.emplace(false);
    }
    const int64_t offset = group.import != nullptr ? 0 : group.whole.offset();
    for (const Member& member : group.members) {
      NativeTensor* object = as_native(member.object.ptr());
      const Tensor& value = member.value;
      // A detached import is no view, so it can become a leaf or be resized.
      const bool is_whole = group.import != nullptr && !group.real.is(group.import->real) &&
                            value.layout() == group.import->memory.layout && value.offset() == 0 &&
                            group.members.size() == 1;
      nb::object real =
          &member == group.exact || is_whole ? group.real : view_of(group.real, offset, value);
      if (object->dict != nullptr) move_attributes(object, real);
      if (nb::len(nodes_) > 0 && value.requires_grad() &&
          !(&member == group.exact && value.root().node->is_leaf() && value.lineage() == 0)) {
        state_.pasts.attr("add")(real, Past{value}, nodes_);
      }
      object->real = real.release().ptr();
      retire(object);
    }
  }

  void retire(NativeTensor* object) {
    object->value = Tensor();
    state_.retired.add(object);
  }

  void decode(NativeTensor* object) {
    const nb::object held = nb::borrow(as_object(object));
    state_.retired.add(object);
    const nb::object encoding = nb::borrow(unwrapped(encoding_of(held.ptr())));
    nb::delattr(held, FINEGRAD_NAME("_finegrad_encoding"));
    const nb::object real =
        pytorch.module.attr("decode")(encoding, nb::getattr(object->real, "dtype"));
    move_attributes(object, real);
    Py_SETREF(object->real, Py_NewRef(real.ptr()));
  }

  static void move_attributes(NativeTensor* object, nb::handle real) {
    pytorch.module.attr("move_attributes")(nb::handle(object->dict), real);
  }

  State& state_;
  bool body_continues_;
  bool has_history_ = false;
  std::vector<Group> groups_;
  std::unordered_map<const Root*, size_t> positions_;  // in `groups_`
  std::vector<Tensor> inner_leaves_;
  std::unordered_map<Node*, std::shared_ptr<Source>> leaves_;
  std::vector<std::pair<nb::object, nb::object>> gradients_;  // of leaves
  std::vector<const Import*> overwritten_;
  nb::list nodes_;                     // of PyTorch, weakly, if the body goes on
  std::vector<nb::object> histories_;  // for the imports that are owed one, in order
  std::shared_ptr<Watches> watches_ = std::make_shared<Watches>();
};

}  // namespace

void hand_over(State& state, bool body_continues) {
  if (state.live.first() == nullptr && state.imports.all().empty()) return;
  Handover(state, body_continues).run();
}

}  // namespace finegrad::python
