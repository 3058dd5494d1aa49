// Turns a call's native objects into torch tensors with the same memory, aliasing and history.
//
// Each root is exported once, and the objects on it become views of that tensor outside the
// autograd node, where PyTorch lets them be written. A view of another object is taken from that.
#include <unordered_map>

#include "finegrad/autograd/view_set.h"
#include "native/call/capture.h"
#include "native/call/encoded.h"
#include "native/call/members.h"
#include "native/call/placement.h"
#include "native/call/state.h"
#include "native/call/torch_views.h"

namespace finegrad::python {
namespace {

struct Member {
  nb::object object;
  Tensor value;
};

// The live objects on one root.
struct Group {
  std::vector<Member> members;     // a view after those that it descends from
  Tensor whole;                    // what `real` holds
  const Member* exact = nullptr;   // the object that is `whole` itself, if one is
  const Import* import = nullptr;  // if `real` derives from an imported tensor
  nb::object real;
  nb::object dtype;  // if its members are encodings in a wider one
  bool is_retired = false;

  Root& root() const { return members.front().value.root(); }
};

// The import that the root is, or whose memory it views without history.
const Import* import_behind(const Root& root) {
  const Mirror* mirror = mirror_of(*root.storage);
  const Import* import = import_of(mirror != nullptr ? mirror->original.storage() : *root.storage);
  if (import == nullptr || &import->value.storage() != root.storage.get()) return nullptr;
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

bool is_source_of_all(const Member& source, const Group& group) {
  const ViewSet set({&source.value, 1});
  return set.empty() || std::ranges::all_of(group.members, [&](const Member& member) {
           bool found = false;
           set.for_each_passed(group.root().node.get(), member.value.lineage(),
                               [&](size_t, const Lineage&) { found = true; });
           return found;
         });
}

// A body that goes on may ask where a view lies in its storage, so it gets all of that.
void choose_whole(Group& group, bool body_continues) {
  const Tensor flat = flat_view(group.root());
  const Member& oldest = group.members.front();
  const Tensor& value = oldest.value;
  const bool covers = value.layout()->dense && value.numel() == flat.numel();
  const bool suffices = value.numel() == 0 || (!body_continues && !value.layout()->may_overlap());
  const bool is_alone = group.members.size() == 1;
  if (is_inner_leaf(value) ||
      (is_alone ? covers || suffices : covers && is_source_of_all(oldest, group)))
    group.exact = &oldest;
  group.whole = group.exact != nullptr ? value : flat;
}

// The imported tensor as the root sees it: with its history, or without in one of three ways.
nb::object as_seen_by(const Root& root, const Import& import, nb::object real) {
  if (&root == &import.value.root() || root.kind == Root::Kind::NoGradView) return real;
  if (root.kind == Root::Kind::Unversioned) return real.attr("data");
  return call_method(real, FINEGRAD_NAME("detach"));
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
    if (state_.imports.placement) state_.imports.placement->write_back(state_.imports);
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
    watch_saved();
    for (Group& group : groups_) retire(group);
    for (const auto& [leaf, gradient] : gradients_) {
      leaf.attr("grad") = nb::handle(unwrapped(gradient.ptr()));
    }
    while (state_.encoded.first() != nullptr) decode(state_.encoded.first());
    if (Capture* capture = std::exchange(state_.capture, nullptr)) capture->finish(watches_);
  }

 private:
  // Takes every value before PyTorch first releases the GIL, so that no other thread uses one.
  void collect() {
    for (NativeTensor* object = state_.live.first(); object != nullptr; object = object->next) {
      if (object->real == nullptr) take(object);
    }
    for (NativeTensor* object = state_.encoded.first(); object != nullptr; object = object->next)
      owners_[encoding_of(as_object(object))] = nb::borrow(as_object(object));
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
    const Mirror* mirror = mirror_of(value.storage());
    source->real =
        export_result(mirror != nullptr ? mirror->original : value).attr("requires_grad_")();
    if (const Tensor& gradient = as_leaf(node)->grad; gradient.defined()) {
      take(as_native(gradients_.emplace_back(source->real, wrapped(gradient)).second.ptr()));
    }
    leaves_[node] = std::move(source);
  }

  void check_imports() {
    for (Import& import : state_.imports.all()) {
      has_history_ |= import.recorded;
      // Another thread, or code that the doors do not see, has written to it.
      if (version_of(import.real) == import.version) continue;
      overwritten_.push_back(&import);
      if (import.source && import.source->snapshot) import.source->real.reset();
    }
  }

  // The object that a member encodes, if any.
  nb::handle owner_of(const Member& member) const {
    const auto found = owners_.find(member.object.ptr());
    return found == owners_.end() ? nb::handle() : nb::handle(found->second);
  }

  static bool is_complex(nb::handle owner) {
    return is_true(call_method(unwrapped(owner.ptr()), FINEGRAD_NAME("is_complex")));
  }

  // Gives a group its torch tensor, unless that needs a node.
  bool settle(Group& group) {
    std::ranges::stable_sort(group.members, {},
                             [](const Member& m) { return m.value.lineage().serial(); });
    const Root& root = group.root();
    const nb::handle owner = owner_of(group.members.front());
    if (owner && !is_complex(owner)) group.dtype = nb::getattr(unwrapped(owner.ptr()), "dtype");
    group.import = import_behind(root);
    if (group.import != nullptr) {
      group.whole = group.import->value;
      return true;
    }
    choose_whole(group, body_continues_);
    if (is_inner_leaf(group.whole)) {
      group.real = leaves_[root.node.get()]->real;
    } else if (!root.node) {
      const Mirror* mirror = mirror_of(*root.storage);
      if (mirror != nullptr) group.exact = nullptr;
      group.real =
          mirror != nullptr ? export_result(mirror->original) : export_resizable(group.whole);
    }
    return group.real.is_valid();
  }

  void export_roots() {
    std::vector<Tensor> outputs;
    std::vector<Group*> computed;
    std::vector<const Import*> written;
    for (Group& group : groups_) {
      if (settle(group)) continue;
      outputs.push_back(group.whole);
      computed.push_back(&group);
    }
    for (auto& [node, source] : leaves_) node->extras->payload = source;
    for (const Import& import : state_.imports.all()) {
      if (import.recorded) {
        outputs.push_back(import.value);
        written.push_back(&import);
      } else if (import.versioned) {
        pytorch.increment_version(nb::make_tuple(import.real));
      }
    }
    if (outputs.empty()) return;
    // A write-back changes its tensor's history, and the nodes made after it need the old one.
    for (const Import& import : state_.imports.all()) {
      if (!written.empty() && import.source && import.source->snapshot) import.source->real.reset();
    }
    attach(outputs, earlier_results(), watches_, state_.origin, state_.inherited.parent,
           [&](size_t i, nb::object real) {
             if (i >= computed.size()) return write_back(*written[i - computed.size()], real);
             computed[i]->real = std::move(real);
             return results_of(*computed[i]);
           });
  }

  // Views of leaves, which need no node, and the results of the graph that this call
  // differentiates.
  std::vector<Result> earlier_results() {
    std::vector<Result> results = state_.inherited.live_results();
    for (Group& group : groups_) {
      const Node* node = group.root().node.get();
      if (node == nullptr || !node->is_leaf() || (group.import == nullptr && !group.real)) continue;
      for (Result& result : results_of(group)) {
        if (result.value.lineage()) results.push_back(std::move(result));
      }
    }
    return results;
  }

  std::vector<Result> results_of(Group& group) {
    retire(group);
    std::vector<Result> results;
    if (group.import == nullptr && group.exact == nullptr)
      results.push_back({group.whole, group.real});
    for (const Member& member : group.members) {
      results.push_back({member.value, nb::borrow(unwrapped(member.object.ptr()))});
      const nb::handle owner = owner_of(member);
      if (!owner || !is_complex(owner)) continue;
      decode(as_native(owner.ptr()));
      results.back().owner = nb::borrow(unwrapped(owner.ptr()));
      results.back().real = pytorch.module.attr("encode")(results.back().owner);
    }
    return results;
  }

  // The values are in place already: the copy gives the tensor, and its base, the new history.
  std::vector<Result> write_back(const Import& import, nb::handle history) {
    import.real.attr(FINEGRAD_NAME("copy_"))(history);
    const auto group = positions_.find(&import.value.root());
    std::vector<Result> results;
    if (group != positions_.end()) results = results_of(groups_[group->second]);
    results.push_back({import.value, import.real, true});
    if (import.base == nullptr) return results;
    for (const Import* other : import.overlapping) {
      if (other->base == &import) results.push_back({other->value, other->real, false, false});
    }
    return results;
  }

  void watch_saved() {
    if (state_.inherited.watches) *watches_ = *state_.inherited.watches;
    for (const Import& import : state_.imports.all()) {
      if (import.storage->readers == nullptr) continue;
      const bool is_stale = std::ranges::find(overwritten_, &import) != overwritten_.end();
      const bool is_current = !is_stale && state_.imports.any_written();
      watches_->push_back({import.storage, import.loan().alias,
                           is_current ? version_of(import.real) : import.version});
    }
    for (const Group& group : groups_) {
      const Root& root = group.root();
      if (group.import != nullptr || root.storage->readers == nullptr) continue;
      if (root.kind == Root::Kind::Unversioned) continue;
      watches_->push_back(
          {root.storage, call_method(group.real, FINEGRAD_NAME("detach")), version_of(group.real)});
    }
  }

  void retire(Group& group) {
    if (std::exchange(group.is_retired, true)) return;
    const Root& root = group.root();
    std::optional<TorchGradMode> grad_mode;
    if (group.import != nullptr) {
      const nb::object& real = group.import->real;
      group.real =
          as_seen_by(root, *group.import, group.dtype ? real.attr("_finegrad_original") : real);
      if (root.kind == Root::Kind::NoGradView) grad_mode.emplace(false);
    }
    if (group.dtype) group.real = pytorch.module.attr("decode")(group.real, group.dtype);
    std::vector<Tensor> values;
    for (size_t i = 0; group.members.size() > 1 && i < group.members.size(); ++i)
      values.push_back(group.members[i].value);
    const ViewSet sources(values);
    for (const Member& member : group.members) {
      NativeTensor* object = as_native(member.object.ptr());
      nb::object real = tensor_for(group, member, sources);
      if (object->dict != nullptr) move_attributes(object, real, root.node.get());
      object->real = real.release().ptr();
      retire(object);
    }
  }

  static nb::object tensor_for(const Group& group, const Member& member, const ViewSet& sources) {
    const Tensor& value = member.value;
    // A detached import is no view, so it can become a leaf or be resized.
    const bool is_whole = group.import != nullptr && &value.root() != &group.whole.root() &&
                          value.root().kind != Root::Kind::NoGradView &&
                          value.layout() == group.whole.layout() && value.offset() == 0 &&
                          group.members.size() == 1;
    if (&member == group.exact || is_whole) return group.real;
    const bool is_original = group.import != nullptr || !value.requires_grad() ||
                             (value.root().node->is_leaf() && group.exact != nullptr);
    const Mirror* mirror = is_original ? mirror_of(value.storage()) : nullptr;
    if (mirror != nullptr) return view_of_original(group.real, *mirror, value);
    nb::object real;
    sources.for_each_passed(value.root().node.get(), value.lineage(),
                            [&](size_t i, const Lineage& child) {
                              if (!real && child && &group.members[i] < &member)
                                real = view_of_source(unwrapped(group.members[i].object.ptr()),
                                                      group.members[i].value, value);
                            });
    return real ? real : view_of(group.real, group.whole, value);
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
    move_attributes(object, real, nullptr);
    Py_SETREF(object->real, Py_NewRef(real.ptr()));
  }

  static void move_attributes(NativeTensor* object, nb::handle real, const Node* node) {
    pytorch.members.attr("move_attributes")(nb::handle(object->dict), real,
                                            node != nullptr ? node->order : 0);
  }

  State& state_;
  bool body_continues_;
  bool has_history_ = false;
  std::vector<Group> groups_;
  std::unordered_map<const Root*, size_t> positions_;  // in `groups_`
  std::unordered_map<PyObject*, nb::object> owners_;   // of encodings
  std::vector<Tensor> inner_leaves_;
  std::unordered_map<Node*, std::shared_ptr<Source>> leaves_;
  std::vector<std::pair<nb::object, nb::object>> gradients_;  // of leaves
  std::vector<const Import*> overwritten_;
  std::shared_ptr<Watches> watches_ = std::make_shared<Watches>();
};

}  // namespace

void hand_over(State& state, bool body_continues) {
  state.encoded_inputs.reset();
  if (body_continues) state.capture = nullptr;
  if (state.live.first() == nullptr && state.imports.all().empty()) return state.imports.clear();
  Handover(state, body_continues).run();
}

}  // namespace finegrad::python
