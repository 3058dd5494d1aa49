#include "native/track/storages.h"

#include "native/call/state.h"
#include "native/track/tracker.h"

namespace finegrad::python {
namespace {

std::vector<int64_t> shape_of(nb::handle tensor) {
  const nb::object shape = nb::getattr(tensor, FINEGRAD_NAME("shape"));
  std::vector<int64_t> sizes;
  for (PyObject* size : items_of(shape.ptr())) sizes.push_back(int_of(size));
  return sizes;
}

nb::object storage_of(nb::handle tensor) {
  return call_method(tensor, FINEGRAD_NAME("untyped_storage"));
}

int64_t bytes_of(nb::handle storage) {
  return int_of(call_method(storage, FINEGRAD_NAME("nbytes")));
}

}  // namespace

Storages::Storages(track::Log& log)
    : log_(log), on_death_(nb::cpp_function([this](nb::handle dead) { on_death(dead); })) {}

const void* Storages::address_of(nb::handle tensor) {
  return PyLong_AsVoidPtr(FINEGRAD_TRACK_HELPER("storage_address")(tensor).ptr());
}

const void* Storages::plain_address_of(nb::handle tensor) {
  const nb::handle type = tensor.type();
  if (!type.is(pytorch.tensor_type) && !type.is(pytorch.parameter_type)) return nullptr;
  try {
    return address_of(tensor);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return nullptr;
  }
}

track::Text Storages::text_of(nb::handle dtype) {
  const auto [known, is_new] = dtypes_.try_emplace(dtype.ptr());
  if (is_new) known->second = intern(log_, nb::str(dtype).attr("removeprefix")("torch."));
  return known->second;
}

void Storages::watch(Entry& entry, const void* address, nb::handle watched) {
  addresses_.erase(entry.watch.ptr());
  entry.watch = nb::weakref(watched, on_death_);
  addresses_[entry.watch.ptr()] = address;
}

void Storages::forget(const void* address) {
  log_.free(address);
  addresses_.erase(entries_.extract(address).mapped().watch.ptr());
}

void Storages::leave_owner(const void* address) {
  Entry& entry = entries_.at(address);
  PyObject* owner = std::exchange(entry.owner, nullptr);
  const Revived revived(owner);
  const Shut shut;
  const Unwatched unwatched;
  if (plain_address_of(owner) != address) return forget(address);
  watch(entry, address, storage_of(owner));
  remeasure(entry, owner);
}

void Storages::leave_owners() {
  std::vector<const void*> addresses;
  for (const auto& entry : entries_) addresses.push_back(entry.first);
  for (const void* address : addresses) {
    if (const Entry* entry = find(address); entry != nullptr && entry->owner != nullptr)
      leave_owner(address);
  }
}

void Storages::on_death(nb::handle reference) {
  const void* address = addresses_.at(reference.ptr());
  entries_.at(address).owner == nullptr ? forget(address) : leave_owner(address);
}

// An owner may have been given other memory, and the address of its first may be in use again.
Storages::Entry* Storages::find(const void* address) {
  const auto known = entries_.find(address);
  if (known == entries_.end()) return nullptr;
  Entry& entry = known->second;
  if (entry.owner == nullptr || Py_REFCNT(entry.owner) == 0) return &entry;
  if (plain_address_of(entry.owner) == address) return &entry;
  forget(address);
  return nullptr;
}

Storages::Entry& Storages::add(const void* address, nb::handle tensor, bool through_tensor) {
  Entry made;
  const nb::object watched = through_tensor ? nb::borrow(tensor) : storage_of(tensor);
  made.owner = through_tensor ? tensor.ptr() : nullptr;
  made.bytes =
      through_tensor ? int_of(nb::getattr(tensor, FINEGRAD_NAME("nbytes"))) : bytes_of(watched);
  watch(made, address, watched);
  return entries_[address] = std::move(made);
}

Storages::Entry& Storages::entry(const void* address, nb::handle tensor, Guess guess) {
  if (Entry* known = find(address)) return *known;
  nb::object base = guess.is_result ? nb::none() : nb::getattr(tensor, FINEGRAD_NAME("_base"));
  if (base.is_none() || plain_address_of(base) != address) base = nb::borrow(tensor);
  const bool is_nested = nb::getattr(base, FINEGRAD_NAME("is_nested")).is(Py_True);
  const bool is_parameter = PyObject_TypeCheck(base.ptr(), as_type(pytorch.parameter_type));

  Entry& made = add(address, tensor, guess.kind == track::Kind::Gradient && !is_nested);
  if (!nb::getattr(tensor, FINEGRAD_NAME("is_cpu")).is(Py_True)) {
    made.device = nb::getattr(tensor, FINEGRAD_NAME("device"));
  }
  made.id = log_.add_tensor(
      address, {.shape = is_nested ? std::vector{int_of(base.attr("numel")())} : shape_of(base),
                .bytes = made.bytes,
                .dtype = text_of(nb::getattr(base, FINEGRAD_NAME("dtype"))),
                .device = made.device ? intern(log_, nb::str(made.device)) : log_.intern("cpu"),
                .kind = is_parameter ? track::Kind::Parameter : guess.kind,
                .is_result = guess.is_result});
  return made;
}

void Storages::remeasure(Entry& entry, nb::handle tensor) {
  if (entry.owner != nullptr) return;
  const int64_t bytes = bytes_of(storage_of(tensor));
  if (bytes <= entry.bytes) return;
  entry.bytes = bytes;
  log_.set_size(entry.id, shape_of(tensor), bytes);
}

void Storages::reshape(const Entry& entry, nb::handle tensor) {
  if (nb::getattr(tensor, FINEGRAD_NAME("is_nested")).is(Py_True)) return;
  if (int_of(nb::getattr(tensor, FINEGRAD_NAME("nbytes"))) != entry.bytes) return;
  log_.set_size(entry.id, shape_of(tensor), entry.bytes);
}

void Storages::alias(nb::handle tensor, track::Id id) {
  const void* address = address_of(tensor);
  if (find(address) == nullptr) add(address, tensor, true).id = id;
}

}  // namespace finegrad::python
