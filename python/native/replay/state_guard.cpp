// Runs, compares and builds the probes of a guard.
#include "native/replay/state_guard.h"

#include <algorithm>
#include <numeric>

#include "native/call/encoded.h"
#include "native/replay/lazy_recording.h"
#include "native/tensor/convert.h"

namespace finegrad::python {
namespace {

using Read = Probe::Read;
using Style = Probe::Style;

// A failed read counts as an absent reference.
nb::object or_absent(PyObject* result) {
  if (result == nullptr) PyErr_Clear();
  return nb::steal(result);
}

nb::object contents_of(PyObject* array) {
  const nb::object view = or_absent(PyMemoryView_FromObject(array));
  if (!view.is_valid()) return {};
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(view.ptr());
  return nb::make_tuple(buffer.format, buffer.readonly, view.attr("shape"), view.attr("strides"),
                        view.attr("tobytes")());
}

// A proxy shows its mapping only to the collector.
nb::object mapping_behind(PyObject* proxy) {
  PyObject* mapping = nullptr;
  const auto note = [](PyObject* referent, void* found) {
    *static_cast<PyObject**>(found) = referent;
    return 0;
  };
  Py_TYPE(proxy)->tp_traverse(proxy, note, &mapping);
  return nb::borrow(mapping);
}

nb::object read_one(const Probe& probe, PyObject* holder) {
  switch (probe.read) {
    case Read::Entry:
      return nb::borrow(PyDict_GetItem(holder, probe.key));
    case Read::Lookup:
      return nb::borrow(_PyType_Lookup(reinterpret_cast<PyTypeObject*>(holder), probe.key));
    case Read::Descriptor:
      return or_absent(
          Py_TYPE(probe.key)->tp_descr_get(probe.key, holder, nb::handle(holder).type().ptr()));
    case Read::Namespace:
      return or_absent(PyObject_GenericGetDict(holder, nullptr));
    case Read::Referent:
      return PyWeakref_CheckRef(holder) ? or_absent(PyObject_CallNoArgs(holder))
                                        : mapping_behind(holder);
    case Read::Parts:
      return parts_of_input(holder);
    default:
      return contents_of(holder);
  }
}

// Calls `each` with the references that a probe reads, for as long as it returns true. Sizes are
// read afresh at each step, because comparing two values may run Python.
template <class F>
bool read_all(const Probe& probe, PyObject* holder, F&& each) {
  if (probe.read == Read::Items) {
    for (Py_ssize_t i = 0; i < Py_SIZE(holder); ++i) {
      if (!each(PySequence_Fast_ITEMS(holder)[i])) return false;
    }
  } else if (probe.read == Read::Entries) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(holder, &at, &key, &value) != 0;) {
      const nb::object alive = nb::borrow(value);
      if (!each(key) || !each(value)) return false;
    }
  } else if (probe.read == Read::Members) {
    const nb::object members =
        or_absent(reinterpret_cast<PyTypeObject*>(probe.key)->tp_iter(holder));
    while (members.is_valid()) {
      const nb::object member = or_absent(PyIter_Next(members.ptr()));
      if (!member.is_valid()) break;
      if (!each(member.ptr())) return false;
    }
  } else {
    return each(read_one(probe, holder).ptr());
  }
  return true;
}

bool holds_exactly(PyObject* sequence, PyObject* const* expected, size_t count) {
  const std::span<PyObject* const> items = items_of(sequence);
  return items.size() == count && std::equal(items.begin(), items.end(), expected);
}

PyObject* original(PyObject* found) {
  return found == nullptr ? nullptr : original_code(unswapped(found));
}

bool equals(PyObject* found, PyObject* expected) {
  const nb::object alive = nb::borrow(found);
  return same_value(found, expected) || original(found) == expected;
}

}  // namespace

void Destination::store(const Bindings& bindings, nb::handle value) const {
  PyObject* target = holder.in(bindings);
  const int status =
      key != nullptr ? PyDict_SetItem(target, key, value.ptr()) : PyCell_Set(target, value.ptr());
  if (status != 0) throw nb::python_error();
}

bool StateGuard::accepts(uint32_t slot, PyObject* found, Bindings& bindings) const {
  const int32_t rule = rules_[slot];
  if (rule < 0)
    return found == expected_[slot] || rule == kIgnored || equals(found, expected_[slot]);
  if (rule < std::ssize(bindings)) return original(found) == bindings[rule].ptr();
  if (found == nullptr) return false;
  PyTypeObject* type = bound_[rule].type;
  if (Py_TYPE(found) != type) found = unswapped(found);
  if (Py_TYPE(found) != type) return false;
  bindings.push_back(nb::borrow(found));
  return true;
}

std::optional<Position> StateGuard::match(const Probe& probe, Bindings& bindings) const {
  const uint32_t end = probe.first + probe.count;
  uint32_t slot = probe.first;
  const bool all_read = read_all(probe, probe.holder.in(bindings), [&](PyObject* found) {
    if (slot == end) return false;
    const bool is_identical = found == expected_[slot] && found != nullptr;
    if (!is_identical && !accepts(slot, found, bindings)) return false;
    ++slot;
    return true;
  });
  if (all_read && slot == end) return std::nullopt;
  if (all_read || slot == end) return probe.from;
  return Position{static_cast<int32_t>(&probe - probes_.data()),
                  static_cast<int32_t>(slot - probe.first)};
}

std::optional<Position> StateGuard::match(Bindings& bindings) const {
  for (size_t root = 0; root < bindings.size(); ++root) {
    if (Py_TYPE(bindings[root].ptr()) != bound_[root].type) return bound_[root].origin;
  }
  bindings.reserve(bound_.size());
  for (const Probe& probe : probes_) {
    // Most references are in lists of numbers that nobody has touched.
    if (probe.read == Read::Items &&
        holds_exactly(probe.holder.in(bindings), expected_.data() + probe.first, probe.count)) {
      continue;
    }
    if (const std::optional<Position> miss = match(probe, bindings)) return miss;
  }
  return find_alias(bindings);
}

// The recorded bindings were distinct, so only those at another address now can be aliases.
std::optional<Position> StateGuard::find_alias(const Bindings& bindings) const {
  std::vector<std::pair<const PyObject*, Position>> moved;
  for (size_t i = 0; i < bindings.size(); ++i) {
    const PyObject* address = bindings[i].ptr();
    if (address == bound_[i].address) continue;
    const auto other = std::ranges::lower_bound(by_address_, address, std::less<>(),
                                                [&](int32_t k) { return bound_[k].address; });
    if (other != by_address_.end() && bound_[*other].address == address &&
        bindings[*other].ptr() == address) {
      return bound_[i].origin;
    }
    moved.emplace_back(address, bound_[i].origin);
  }
  const auto address_of = [](const auto& entry) { return entry.first; };
  std::ranges::sort(moved, std::less<>(), address_of);
  const auto twice = std::ranges::adjacent_find(moved, {}, address_of);
  return twice == moved.end() ? std::nullopt : std::optional(twice->second);
}

bool StateGuard::is_unchanged(uint32_t slot, PyObject* found, const Bindings& bindings) const {
  const int32_t rule = rules_[slot];
  if (rule < 0) return rule == kIgnored || equals(found, expected_[slot]);
  PyObject* before = bindings[rule].ptr();
  const bool stands_in = found != nullptr && is_native(found) && as_native(found)->real == before;
  return (stands_in || original(found) == before) && Py_TYPE(before) == bound_[rule].type;
}

std::vector<Change> StateGuard::changes(const Bindings& bindings) const {
  std::vector<Change> changes;
  for (int32_t index = 0; index < std::ssize(probes_); ++index) {
    const Probe& probe = probes_[index];
    uint32_t offset = 0;
    const bool all_read = read_all(probe, probe.holder.in(bindings), [&](PyObject* found) {
      if (offset == probe.count) return false;
      const nb::object value = nb::borrow(found);
      if (!is_unchanged(probe.first + offset, found, bindings)) {
        changes.push_back({{index, static_cast<int32_t>(offset)}, value});
      }
      ++offset;
      return true;
    });
    if (!all_read || offset != probe.count) changes.push_back({probe.from, {}});
  }
  return changes;
}

std::optional<Destination> StateGuard::destination(Position position) const {
  if (position.probe < 0) return std::nullopt;
  const Probe& probe = probes_[position.probe];
  const uint32_t slot = probe.first + position.offset;
  if (rules_[slot] == kExact && expected_[slot] == nullptr) return std::nullopt;
  // The interpreter caches what it finds in the dict of a class.
  if (probe.style == Style::ClassAttribute) return std::nullopt;
  if (probe.read == Read::Entry) return Destination{probe.holder, probe.key};
  if (probe.read == Read::Entries && position.offset % 2 == 1 && rules_[slot - 1] == kExact) {
    return Destination{probe.holder, expected_[slot - 1]};
  }
  if (probe.holder.pinned == nullptr && bound_[probe.holder.binding].type == &PyCell_Type) {
    return Destination{probe.holder};
  }
  return std::nullopt;
}

int StateGuard::traverse(visitproc visit, void* arg) const {
  for (const nb::object& object : kept_) Py_VISIT(object.ptr());
  return 0;
}

// The name or key under which a probe read a reference; null if it has only a number.
PyObject* StateGuard::label(Position position) const {
  const Probe& probe = probes_[position.probe];
  if (probe.read == Read::Entries) return expected_[probe.first + (position.offset & ~1)];
  if (probe.read != Read::Items || probe.name == nullptr) return probe.name;
  return position.offset < Py_SIZE(probe.name) ? PyTuple_GET_ITEM(probe.name, position.offset)
                                               : nullptr;
}

// The path starts at the last variable on the way. The place is the last one in the project's code.
std::string StateGuard::describe(Position position) const {
  std::string path;
  std::string place;
  bool is_whole = false;
  for (; position.probe >= 0; position = probes_[position.probe].from) {
    const Probe& probe = probes_[position.probe];
    if (probe.style == Style::Hidden) continue;
    PyObject* name = label(position);
    const std::string text(text_of(name));
    const bool is_variable =
        probe.style == Style::Variable || (probe.read == Read::Items && name != nullptr);
    if (probe.style == Style::Subscript && !is_variable) {
      const bool has_key = name != nullptr && is_value(name);
      const std::string key = has_key ? nb::repr(name).c_str() : std::to_string(position.offset);
      if (!is_whole) path = '[' + key + ']' + path;
      continue;
    }
    if (place.empty()) place = vocabulary_->where(text);
    if (!is_whole) path = (is_variable ? text : '.' + text) + path;
    is_whole = is_whole || is_variable;
  }
  return '`' + (is_whole ? path : root_names_[position.offset] + path) + '`' + place;
}

GuardBuilder::GuardBuilder(std::shared_ptr<const Vocabulary> vocabulary) {
  guard_.vocabulary_ = std::move(vocabulary);
}

int32_t GuardBuilder::number(PyObject* object, Position origin) {
  const auto [entry, is_new] = numbers_.try_emplace(object, bindings_.size());
  if (is_new) {
    bindings_.push_back(nb::borrow(object));
    guard_.bound_.push_back({Py_TYPE(object), object, origin});
    pin(nb::handle(object).type().ptr());
  }
  return entry->second;
}

Holder GuardBuilder::add_root(nb::handle object, std::string name) {
  guard_.root_names_.push_back(std::move(name));
  return {nullptr, number(object.ptr(), {-1, static_cast<int32_t>(bindings_.size())})};
}

std::vector<nb::object> GuardBuilder::open(Probe probe) {
  std::vector<nb::object> found;
  read_all(probe, probe.holder.in(bindings_), [&](PyObject* object) {
    found.push_back(nb::borrow(original(object)));
    return true;
  });
  probe.first = guard_.size();
  probe.count = found.size();
  pin(probe.key);
  pin(probe.name);
  guard_.probes_.push_back(probe);
  return found;
}

Position GuardBuilder::position() const {
  return {static_cast<int32_t>(guard_.probes_.size() - 1),
          static_cast<int32_t>(guard_.size() - guard_.probes_.back().first)};
}

void GuardBuilder::add_slot(int32_t rule, PyObject* expected) {
  guard_.rules_.push_back(rule);
  guard_.expected_.push_back(expected);
}

void GuardBuilder::ignore() { add_slot(StateGuard::kIgnored); }

void GuardBuilder::expect(PyObject* object) { add_slot(StateGuard::kExact, pin(object).pinned); }

Holder GuardBuilder::bind(PyObject* object) {
  const int32_t binding = number(object, position());
  add_slot(binding);
  return {nullptr, binding};
}

Holder GuardBuilder::pin(PyObject* object) {
  if (object != nullptr) guard_.kept_.push_back(nb::borrow(object));
  return {object};
}

std::pair<StateGuard, Bindings> GuardBuilder::finish() && {
  guard_.by_address_.resize(bindings_.size());
  std::iota(guard_.by_address_.begin(), guard_.by_address_.end(), 0);
  std::ranges::sort(guard_.by_address_, std::less<>(),
                    [&](int32_t k) { return guard_.bound_[k].address; });
  return {std::move(guard_), std::move(bindings_)};
}

}  // namespace finegrad::python
