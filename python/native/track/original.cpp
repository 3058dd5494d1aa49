// A tensor is followed by a weak reference, and looked at when it dies or is unpacked. Only if its
// data has been replaced does it matter whether it was an input: it was, unless the node that
// unpacks it also made it.
#include "native/track/original.h"

#include <unordered_map>
#include <vector>

#include "native/call/state.h"
#include "native/track/tracker.h"

namespace finegrad::python {
namespace {

// It does not keep the node alive.
struct NodeId {
  const PyTypeObject* type = nullptr;  // null for none
  uint64_t number = 0;

  bool operator==(const NodeId& other) const = default;
};

NodeId id_of(nb::handle node) {
  if (node.is_none()) return {};
  return {Py_TYPE(node.ptr()),
          nb::cast<uint64_t>(call_method(node, FINEGRAD_NAME("_sequence_nr")))};
}

bool has(nb::handle tensor, nb::handle flag) { return nb::getattr(tensor, flag).is(Py_True); }

bool is_view(nb::handle tensor) {
  return call_method(tensor, FINEGRAD_NAME("_is_view")).is(Py_True);
}

// Equal for tensors of the same elements. A storage's address would not do, as offloading frees it.
nb::object place_of(nb::handle tensor) {
  const auto ask = [&](nb::handle method) { return call_method(tensor, method); };
  return nb::make_tuple(nb::weakref(ask(FINEGRAD_NAME("untyped_storage"))),
                        ask(FINEGRAD_NAME("storage_offset")),
                        nb::getattr(tensor, FINEGRAD_NAME("shape")), ask(FINEGRAD_NAME("stride")),
                        nb::getattr(tensor, FINEGRAD_NAME("dtype")), ask(FINEGRAD_NAME("is_conj")),
                        ask(FINEGRAD_NAME("is_neg")));
}

bool can_follow(nb::handle tensor) { return is_true(FINEGRAD_TRACK_HELPER("can_follow")(tensor)); }

std::string summary_of(nb::handle tensor) {
  return nb::str(FINEGRAD_TRACK_HELPER("summary_of")(tensor)).c_str();
}

void check_version(nb::handle tensor, int64_t expected) {
  const int64_t version = version_of(tensor);
  if (version == expected) return;
  fail("one of the variables needed for gradient computation has been modified by an inplace ",
       "operation: ", summary_of(tensor), " is at version ", version, "; expected version ",
       expected, " instead. Hint: enable anomaly detection to find the operation that failed to ",
       "compute its gradient, with torch.autograd.set_detect_anomaly(True, check_nan=False).");
}

}  // namespace

class Original::Followed : public std::enable_shared_from_this<Followed> {
 public:
  enum class Role : uint8_t { Input, Output, Unknown };

  Followed(nb::handle tensor, bool is_input)
      : tensor_(tensor.ptr()),
        watch_(nb::weakref(tensor, on_death())),
        place_(place_of(tensor)),
        is_input_(is_input || has(tensor, FINEGRAD_NAME("is_leaf"))),
        requires_grad_(has(tensor, FINEGRAD_NAME("requires_grad"))) {
    by_watch()[watch_.ptr()] = this;
  }
  Followed(const Followed&) = delete;
  Followed& operator=(const Followed&) = delete;
  ~Followed() { by_watch().erase(watch_.ptr()); }

  // None once it has died.
  nb::object tensor() const { return watch_(); }

  // Its data, if that is no longer what was saved; else null.
  nb::object replacement() {
    const nb::object alive = tensor();
    return alive.is_none() ? last_data_ : look_at(alive);
  }

  // To the running node. If it has died, its data must have been replaced.
  Role role() {
    if (is_input_) return Role::Input;
    if (const nb::object alive = tensor(); !alive.is_none()) note_maker(alive);
    const NodeId saver = id_of(running_node());
    if (maker_ == NodeId() || saver == NodeId()) return Role::Unknown;
    if (maker_ == saver) return Role::Output;
    // The node of an op that wrote to a view is hidden in this one.
    const bool is_hidden = std::string_view(saver.type->tp_name) == "CopySlices";
    return is_view_ && is_hidden ? Role::Unknown : Role::Input;
  }

  // Under hooks a node gets a new tensor for each input, and a backward that creates a graph saves
  // that where it would have saved the input. These tie such a save to the input.
  static std::shared_ptr<Followed> lend(nb::handle input) {
    const NodeId node = id_of(running_node());
    if (std::exchange(borrower, node) != node) loans.clear();
    auto loan = std::make_shared<Followed>(input, true);
    loans.push_back(loan);
    return loan;
  }
  static bool has_loans() { return !loans.empty(); }
  static std::shared_ptr<Followed> lent_as(nb::handle tensor) {
    if (id_of(running_node()) != borrower) loans.clear();
    if (loans.empty() || is_view(tensor)) return nullptr;
    const nb::object place = place_of(tensor);
    const bool requires_grad = has(tensor, FINEGRAD_NAME("requires_grad"));
    for (const std::weak_ptr<Followed>& weak : loans) {
      std::shared_ptr<Followed> loan = weak.lock();
      if (loan && loan->requires_grad_ == requires_grad && loan->place_.equal(place)) return loan;
    }
    return nullptr;
  }

 private:
  // Never destroyed, since a graph may outlive the statics.
  static std::unordered_map<const PyObject*, Followed*>& by_watch() {
    static auto& all = *new std::unordered_map<const PyObject*, Followed*>;
    return all;
  }

  static nb::handle on_death() {
    static const nb::handle callback = nb::cpp_function([](nb::handle watch) {
                                         const auto found = by_watch().find(watch.ptr());
                                         if (found != by_watch().end()) found->second->look_last();
                                       }).release();
    return callback;
  }

  // No Python code may be given a dying tensor, as a debugger could keep it.
  void look_last() {
    const std::shared_ptr<Followed> alive = shared_from_this();  // PyTorch releases the GIL
    const Revived revived(tensor_);
    const Shut shut;
    const Unwatched unwatched;
    last_data_ = look_at(tensor_);
    if (last_data_ && !is_input_) note_maker(tensor_);
  }

  nb::object look_at(nb::handle tensor) const {
    if (place_of(tensor).equal(place_)) return {};
    return call_method(tensor, FINEGRAD_NAME("detach"));
  }

  void note_maker(nb::handle tensor) {
    is_view_ = is_view(tensor);
    maker_ = {};
    try {
      maker_ = id_of(maker_of(tensor));
    } catch (const nb::python_error& error) {
      // PyTorch refuses to tell for some views whose base was written to.
      if (!error.matches(PyExc_RuntimeError)) throw;
    }
  }

  static inline thread_local NodeId borrower;
  static inline thread_local std::vector<std::weak_ptr<Followed>> loans;

  PyObject* tensor_;
  nb::object watch_, place_, last_data_;
  bool is_input_, requires_grad_, is_view_ = false;
  NodeId maker_;
};

Original::Original(nb::handle tensor, nb::handle kept)
    : version_(version_of(tensor)), is_kept_(kept.is(tensor)) {
  const bool may_be_lent = Followed::has_loans();
  if ((is_kept_ && !may_be_lent) || !can_follow(tensor)) return;
  if (may_be_lent) followed_ = Followed::lent_as(tensor);
  if (!followed_ && !is_kept_) followed_ = std::make_shared<Followed>(tensor, false);
}

nb::object Original::unpack(nb::handle saved) {
  using Role = Followed::Role;
  const Unwatched unwatched;
  check_version(saved, version_);
  const bool creates_graph = pytorch.is_grad_enabled().is(Py_True) && !running_node().is_none();
  if (creates_graph && (followed_ || is_kept_)) {
    const nb::object input = followed_ ? followed_->tensor() : nb::borrow(saved);
    if (!input.is_none() && (followed_ ? followed_->role() == Role::Input : can_follow(input)))
      lent_ = Followed::lend(input);
  }
  const nb::object replacement = followed_ ? followed_->replacement() : nb::object();
  const Role role = replacement ? followed_->role() : Role::Output;
  if (role == Role::Unknown) {
    fail("backward: expected the `.data` of ", summary_of(saved), " to stay as it was saved, but ",
         "it was replaced. Under finegrad.track or an offload plan it cannot be told which ",
         "PyTorch would use here. Replace the data before the tensor is used, or that of a clone.");
  }
  return role == Role::Input ? replacement : nb::borrow(saved);
}

}  // namespace finegrad::python
