// Gives each of PyTorch's storages its place in the log, and tells the log when it dies.
//
// A storage's Python object lives exactly as long as the storage, so a weak reference to it sees
// the free without delaying it. But that object counts as a user of the storage, and autograd adds
// to a gradient in place only if it has no other. So a gradient is watched through the tensor that
// owns it, and its storage gets an object only as that tensor dies.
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
    nb::object watch;                   // a weak reference to the storage, or to `owner`
    PyObject* owner = nullptr;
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
    if (const void* address = plain_address_of(tensor))
      return f(entry(address, tensor, guess), tensor);
    for (const nb::handle part : FINEGRAD_TRACK_HELPER("parts_of")(tensor)) {
      f(entry(address_of(part), part, guess), part);
    }
  }

  // For a storage that an op has written, and may have resized.
  void remeasure(Entry& entry, nb::handle tensor);
  // Gives the record the shape of `tensor`, unless that is only a part of its storage.
  void reshape(const Entry& entry, nb::handle tensor);
  // Makes the storage of `tensor` stand for a tensor of the log whose death another source sees.
  void alias(nb::handle tensor, track::Id id);
  // Watches every storage itself from now on, since PyTorch cannot swap a weakly held tensor.
  void leave_owners();

 private:
  static const void* address_of(nb::handle tensor);
  // Null unless it is a plain tensor with one storage.
  static const void* plain_address_of(nb::handle tensor);
  Entry* find(const void* address);
  Entry& entry(const void* address, nb::handle tensor, Guess guess);
  Entry& add(const void* address, nb::handle tensor, bool through_tensor);
  void watch(Entry& entry, const void* address, nb::handle watched);
  void leave_owner(const void* address);
  void on_death(nb::handle reference);
  void forget(const void* address);
  track::Text text_of(nb::handle dtype);

  track::Log& log_;
  nb::object on_death_;
  std::unordered_map<const void*, Entry> entries_;              // by the storage's address
  std::unordered_map<const PyObject*, const void*> addresses_;  // by an entry's `watch`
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
