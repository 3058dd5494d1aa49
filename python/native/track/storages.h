// Gives each of PyTorch's storages its place in the log, and tells the log when it dies.
//
// A storage's Python object lives exactly as long as the storage, so a weak reference to it sees
// the free without delaying it.
#pragma once

#include "native/call/pytorch.h"
#include "native/track/support.h"

namespace finegrad::python {

class Storages {
 public:
  struct Entry {
    track::Id id = track::kNone;
    int64_t bytes = 0;
    track::Text module = track::kNone;  // of a parameter
    nb::object device;                  // null for the CPU
    nb::object storage;                 // a weak reference
  };

  // What a storage is taken for if it is new to the log.
  struct Guess {
    track::Kind kind = track::Kind::Input;
    bool is_result = false;
  };

  explicit Storages(track::Log& log);
  Storages(const Storages&) = delete;
  Storages& operator=(const Storages&) = delete;
  ~Storages() = default;

  // Calls `f(entry, part)` for the storage of `tensor`, or for each one that a sparse or wrapped
  // tensor is made of. Torch functions must be disabled.
  template <class F>
  void for_each(nb::handle tensor, Guess guess, const F& f) {
    if (const nb::object storage = storage_of(tensor))
      return f(entry(storage, tensor, guess), tensor);
    for (const nb::handle part : FINEGRAD_TRACK_HELPER("parts_of")(tensor)) {
      f(entry(call_method(part, FINEGRAD_NAME("untyped_storage")), part, guess), part);
    }
  }

  // For a storage that an op has written, and may have resized.
  void remeasure(Entry& entry, nb::handle tensor);
  // Makes the storage of `tensor` stand for a tensor of the log whose death another source sees.
  void alias(nb::handle tensor, track::Id id);

 private:
  // Null unless it is a plain tensor with one storage.
  static nb::object storage_of(nb::handle tensor);
  Entry& entry(nb::handle storage, nb::handle tensor, Guess guess);
  Entry& watch(nb::handle storage);
  track::Text text_of(nb::handle dtype);

  track::Log& log_;
  nb::object on_free_;
  std::unordered_map<const PyObject*, Entry> entries_;
  std::unordered_map<const PyObject*, const PyObject*> keys_;  // of the entries, by weak reference
  std::unordered_map<const PyObject*, track::Text> dtypes_;
};

// Calls `f` for each tensor in an op's argument or result.
template <class F>
void for_each_tensor(PyObject* value, const F& f) {
  if (is_real(value)) return f(nb::handle(value));
  if (!is_list_or_tuple(value)) return;
  for (PyObject* item : items_of(value)) for_each_tensor(item, f);
}

}  // namespace finegrad::python
