// The guard of a plan: the Python state that a body can reach, flattened into a list of probes.
//
// A probe reads some references out of one object. Each is expected to be a value, a pinned object
// (a class, a module, a C function), or a binding: any object of the recorded type, which later
// probes read in turn. So a guard holds no list, instance or tensor of the user's, and another
// object with the same contents passes. Which bindings are one object is part of the guard.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "native/replay/vocabulary.h"

namespace finegrad::python {

// The objects that a guard has bound, starting with its roots.
using Bindings = std::vector<nb::object>;

// The object that a probe reads.
struct Holder {
  PyObject* pinned = nullptr;
  int32_t binding = -1;  // if it is not pinned

  PyObject* in(const Bindings& bindings) const {
    return pinned != nullptr ? pinned : bindings[binding].ptr();
  }
};

// One reference that a probe reads; with no probe, a root.
struct Position {
  int32_t probe = -1;
  int32_t offset = 0;
};

struct Probe {
  enum class Read : uint8_t {
    Items,       // of a list or a tuple
    Entries,     // of a dict: a key, its value, the next key...
    Members,     // what the iterator of the type `key` gives
    Entry,       // of a dict, at `key`
    Lookup,      // of a class, at `key`, through its bases
    Descriptor,  // what the C descriptor `key` gives
    Namespace,   // an instance's dict
    Referent,    // of a weak reference or a mapping proxy
    Parts,       // of a tensor that finegrad cannot hold
    Contents,    // a buffer's format, shape and bytes
  };
  // How a message names what was read.
  enum class Style : uint8_t { Hidden, Subscript, Attribute, ClassAttribute, Variable };

  Read read;
  Style style = Style::Hidden;
  Holder holder = {};
  PyObject* key = nullptr;
  PyObject* name = nullptr;  // for messages; a tuple of names if it reads items
  Position from = {};        // where the holder was found
  uint32_t first = 0;        // its slots
  uint32_t count = 0;
};

// A reference that a call has replaced.
struct Change {
  Position position;
  nb::object value;  // null if it is gone, or if the holder's size changed
};

// Where a replay stores an object: an entry of a dict, or a cell if there is no key.
struct Destination {
  Holder holder;
  PyObject* key = nullptr;

  void store(const Bindings& bindings, nb::handle value) const;
};

class StateGuard {
 public:
  // Extends `bindings`, which holds the roots. Gives the first reference that is not as expected.
  std::optional<Position> match(Bindings& bindings) const;
  // What differs now in the objects that `match` bound.
  std::vector<Change> changes(const Bindings& bindings) const;
  std::optional<Destination> destination(Position position) const;

  // Such as "`model.layers[0].gain` at train.py:12".
  std::string describe(Position position) const;
  Position origin(int32_t binding) const { return bound_[binding].origin; }
  size_t size() const { return rules_.size(); }
  // The references that it owns.
  std::span<const nb::object> kept() const { return kept_; }
  // For the cycle collector.
  int traverse(visitproc visit, void* arg) const;

 private:
  friend class GuardBuilder;

  static constexpr int32_t kExact = -1;
  static constexpr int32_t kIgnored = -2;
  struct Bound {
    PyTypeObject* type;
    const PyObject* address;  // when it was recorded; only compared
    Position origin;
  };

  PyObject* label(Position position) const;
  std::optional<Position> match(const Probe& probe, Bindings& bindings) const;
  bool accepts(uint32_t slot, PyObject* found, Bindings& bindings) const;
  bool is_unchanged(uint32_t slot, PyObject* found, const Bindings& bindings) const;
  std::optional<Position> find_alias(const Bindings& bindings) const;

  std::vector<Probe> probes_;
  // For each slot: a binding, kExact or kIgnored; and the object, unless it is absent or not exact.
  std::vector<int32_t> rules_;
  std::vector<PyObject*> expected_;
  std::vector<Bound> bound_;
  std::vector<int32_t> by_address_;  // the bindings, ordered by their recorded address
  std::vector<nb::object> kept_;
  std::vector<std::string> root_names_;
  std::shared_ptr<const Vocabulary> vocabulary_;
};

// Makes a guard that the present state passes. After each `open`, the caller says what it expects
// of each reference, in order.
class GuardBuilder {
 public:
  explicit GuardBuilder(std::shared_ptr<const Vocabulary> vocabulary);

  Holder add_root(nb::handle object, std::string name);
  // The references that the probe reads now, with originals for the entry points that are swapped.
  std::vector<nb::object> open(Probe probe);
  // Of the next reference.
  Position position() const;
  void ignore();
  void expect(PyObject* object);
  Holder bind(PyObject* object);
  // Keeps an object alive for probes to read.
  Holder pin(PyObject* object);

  const StateGuard& guard() const { return guard_; }
  const Bindings& bindings() const { return bindings_; }
  std::pair<StateGuard, Bindings> finish() &&;

 private:
  void add_slot(int32_t rule, PyObject* expected = nullptr);
  int32_t number(PyObject* object, Position origin);

  StateGuard guard_;
  Bindings bindings_;
  std::unordered_map<PyObject*, int32_t> numbers_;
};

}  // namespace finegrad::python
