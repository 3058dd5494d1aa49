// The saved-tensor hooks of the tracker. PyTorch runs only the innermost pair, so each of the
// user's is wrapped in one of these.
#include <optional>

#include "finegrad/tensor/flag.h"
#include "native/track/original.h"
#include "native/track/tracker.h"

namespace finegrad::python {
namespace {

// What autograd keeps in place of a tensor.
struct Packed {
  nb::object value;                       // the tensor, or what the user's hook made of it
  nb::object unpack;                      // the user's, or None
  std::optional<Original> original = {};  // unless the user's hook has it
  uint64_t tracker = 0;
  std::vector<track::Id> saves = {};
  Holders::Claim claim = {};
};

Tracker* recording_tracker() {
  Tracker* tracker = Tracker::current();
  const bool is_on = tracker != nullptr && tracker->log.is_recording();
  return is_on && !is_true(FINEGRAD_TRACK_HELPER("is_compiling")()) ? tracker : nullptr;
}

// Null for a parameter, and for what has no storage of its own: offloading moves neither.
Holders::Claim claim_of(Tracker& tracker, nb::handle tensor) {
  Holders::Claim claim;
  if (!tensor.type().is(pytorch.tensor_type)) return claim;
  tracker.storages.for_each(tensor, {}, [&](const Storages::Entry& entry, nb::handle part) {
    if (part.is(tensor)) claim = tracker.holders.claim(entry.id, tensor);
  });
  return claim;
}

void log_saves(nb::handle tensor, Packed& packed) {
  Tracker* tracker = recording_tracker();
  if (tracker == nullptr) return;
  const int64_t began = tracker->log.now();
  packed.tracker = tracker->number;
  tracker->holders.look();
  tracker->save(tensor, !packed.unpack.is_none(), packed.saves);
  if (packed.unpack.is_none()) packed.claim = claim_of(*tracker, packed.value);
  tracker->idle_since += tracker->log.now() - began;
}

nb::object call_hook(nb::handle hook, nb::handle argument, bool packs) {
  Tracker* tracker = Tracker::current();
  if (tracker == nullptr) return hook(argument);
  const nb::object alive = nb::find(*tracker);
  const Flag in_hook(packs ? tracker->is_packing() : tracker->is_unpacking());
  return hook(argument);
}

// How many references there are to a tensor and to its memory.
int64_t holders_of(nb::handle tensor) {
  const Unwatched unwatched;
  return Py_REFCNT(tensor.ptr()) + int_of(FINEGRAD_TRACK_HELPER("storage_users")(tensor));
}

Packed pack_plainly(nb::handle tensor) {
  const Unwatched unwatched;
  // A computed tensor may lead to the node that saves it, and that cycle would never be freed.
  const bool is_leaf = nb::getattr(tensor, FINEGRAD_NAME("is_leaf")).is(Py_True);
  Packed packed{is_leaf ? nb::borrow(tensor) : call_method(tensor, FINEGRAD_NAME("detach")),
                nb::none()};
  packed.original.emplace(tensor, packed.value);
  log_saves(tensor, packed);
  return packed;
}

// What counts as saved is what the hook keeps: the tensor, a copy of it, or nothing.
Packed pack(nb::handle user_pack, nb::handle user_unpack, nb::handle tensor) {
  if (user_pack.is_none()) return pack_plainly(tensor);
  const int64_t before = holders_of(tensor);
  Packed packed{nb::none(), nb::borrow(user_unpack)};
  // A checkpoint ends its second forward by raising, once it has kept the last tensor.
  std::exception_ptr raised;
  try {
    packed.value = call_hook(user_pack, tensor, /*packs=*/true);
  } catch (const nb::python_error&) {
    raised = std::current_exception();
  }
  const bool is_kept =
      nb::hasattr(user_pack, FINEGRAD_NAME("is_bystander")) || holders_of(tensor) > before;
  const Unwatched unwatched;
  if (is_kept) {
    log_saves(tensor, packed);
  } else {
    for_each_tensor(packed.value.ptr(), [&](nb::handle copy) { log_saves(copy, packed); });
  }
  if (raised) std::rethrow_exception(raised);
  return packed;
}

nb::object unpack(Packed& packed) {
  Tracker* tracker = Tracker::current();
  if (tracker != nullptr && tracker->number == packed.tracker && !running_node().is_none()) {
    const Unwatched unwatched;
    tracker->holders.look();
    for (const track::Id save : packed.saves) tracker->log.unpack(save);
  }
  if (!packed.unpack.is_none()) return call_hook(packed.unpack, packed.value, /*packs=*/false);
  return packed.original->unpack(packed.value);
}

}  // namespace

void bind_saves(nb::module_& module) {
  nb::class_<Packed>(module, "Packed")
      .def("add_hooks", [](Packed& packed, nb::handle user_pack, nb::handle user_unpack) {
        if (!packed.unpack.is_none()) return false;
        packed.value = call_hook(user_pack, packed.original->unpack(packed.value), /*packs=*/true);
        packed.original.reset();
        packed.unpack = nb::borrow(user_unpack);
        packed.claim.reset();
        return true;
      });
  module.def("pack_tracked", pack, nb::arg("pack").none(), nb::arg("unpack").none(),
             nb::arg("tensor"));
  module.def("unpack_tracked", unpack);
  nb::class_<Original>(module, "Original")
      .def(nb::init<nb::handle, nb::handle>())
      .def("unpack", &Original::unpack);
}

}  // namespace finegrad::python
