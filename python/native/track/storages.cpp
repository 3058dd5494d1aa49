#include "native/track/storages.h"

namespace finegrad::python {
namespace {

std::vector<int64_t> shape_of(nb::handle tensor) {
  const nb::object shape = nb::getattr(tensor, FINEGRAD_NAME("shape"));
  std::vector<int64_t> sizes;
  for (PyObject* size : items_of(shape.ptr())) sizes.push_back(int_of(size));
  return sizes;
}

int64_t bytes_of(nb::handle storage) {
  return int_of(call_method(storage, FINEGRAD_NAME("nbytes")));
}

}  // namespace

Storages::Storages(track::Log& log) : log_(log) {
  on_free_ = nb::cpp_function([this](nb::handle reference) {
    const PyObject* key = keys_.extract(reference.ptr()).mapped();
    log_.free(key);
    entries_.erase(key);
  });
}

nb::object Storages::storage_of(nb::handle tensor) {
  if (!tensor.type().is(pytorch.tensor_type) && !tensor.type().is(pytorch.parameter_type))
    return {};
  PyObject* storage =
      PyObject_CallMethodNoArgs(tensor.ptr(), FINEGRAD_NAME("untyped_storage").ptr());
  if (storage != nullptr) return nb::steal(storage);
  if (PyErr_ExceptionMatches(PyExc_RuntimeError) == 0) throw nb::python_error();
  PyErr_Clear();
  return {};
}

track::Text Storages::text_of(nb::handle dtype) {
  const auto [known, is_new] = dtypes_.try_emplace(dtype.ptr());
  if (is_new) known->second = intern(log_, nb::str(dtype).attr("removeprefix")("torch."));
  return known->second;
}

Storages::Entry& Storages::watch(nb::handle storage) {
  const PyObject* key = storage.ptr();
  Entry made;
  made.storage = nb::weakref(storage, on_free_);
  keys_[made.storage.ptr()] = key;
  made.bytes = bytes_of(storage);
  return entries_[key] = std::move(made);
}

Storages::Entry& Storages::entry(nb::handle storage, nb::handle tensor, Guess guess) {
  if (const auto known = entries_.find(storage.ptr()); known != entries_.end())
    return known->second;
  nb::object base = guess.is_result ? nb::none() : nb::getattr(tensor, FINEGRAD_NAME("_base"));
  if (base.is_none() || !storage_of(base).is(storage)) base = nb::borrow(tensor);
  const bool is_nested = nb::getattr(base, FINEGRAD_NAME("is_nested")).is(Py_True);
  const bool is_parameter = PyObject_TypeCheck(base.ptr(), as_type(pytorch.parameter_type));

  Entry& made = watch(storage);
  if (!nb::getattr(tensor, FINEGRAD_NAME("is_cpu")).is(Py_True)) {
    made.device = nb::getattr(tensor, FINEGRAD_NAME("device"));
  }
  made.id = log_.add_tensor(
      storage.ptr(),
      {.shape = is_nested ? std::vector{int_of(base.attr("numel")())} : shape_of(base),
       .bytes = made.bytes,
       .dtype = text_of(nb::getattr(base, FINEGRAD_NAME("dtype"))),
       .device = made.device ? intern(log_, nb::str(made.device)) : log_.intern("cpu"),
       .kind = is_parameter ? track::Kind::Parameter : guess.kind,
       .is_result = guess.is_result});
  return made;
}

void Storages::remeasure(Entry& entry, nb::handle tensor) {
  const int64_t bytes = bytes_of(entry.storage());
  if (std::exchange(entry.bytes, bytes) < bytes) log_.set_size(entry.id, shape_of(tensor), bytes);
}

void Storages::alias(nb::handle tensor, track::Id id) {
  const nb::object storage = storage_of(tensor);
  if (storage && !entries_.contains(storage.ptr())) watch(storage).id = id;
}

}  // namespace finegrad::python
