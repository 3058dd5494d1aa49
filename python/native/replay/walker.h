// The state of one pass of the walk. walk.cpp follows data, and walk_code.cpp follows functions,
// classes and modules.
#pragma once

#include <deque>
#include <set>
#include <unordered_map>

#include "native/replay/walk.h"

namespace finegrad::python {

class Walker {
 public:
  Walker(const std::shared_ptr<Vocabulary>& vocabulary, bool within_call)
      : names_(*vocabulary), builder_(vocabulary), within_call_(within_call) {}

  // Nothing if the state held names that the vocabulary lacked, so that another pass is needed.
  std::optional<Survey> run(std::span<const WalkRoot> roots) &&;

 private:
  using Read = Probe::Read;
  using Style = Probe::Style;

  // Of the data in a library's own namespaces only the identity is guarded, and any kind will do.
  enum class Care : uint8_t { Full, Identity };
  // An object is opened at most once in each way.
  enum class Way : uint8_t { Whole, ForLibrary, AsAttributes, AsAllAttributes };

  struct Item {
    PyObject* object;
    Holder holder;
    Position from;
    Way way = Way::Whole;
    PyObject* item_names = nullptr;
  };

  // The name and descriptor of each slot of a class that the body may read.
  using Slots = std::vector<std::pair<PyObject*, PyObject*>>;

  // These say what is expected of the next reference of the open probe.
  void take(PyObject* object, Care care = Care::Full);
  Item bind(PyObject* object, Way way = Way::Whole);

  void enqueue(const Item& item);
  void follow(const Item& item, Probe probe, Care care = Care::Full);
  void follow_member(const Item& item, PyTypeObject* type, const char* name, Style style);
  void follow_used_members(const Item& item, PyTypeObject* type,
                           std::initializer_list<const char*> names);
  nb::object read_member(const Item& item, PyTypeObject* type, const char* name);

  void open(const Item& item);
  bool open_contents(const Item& item, PyTypeObject* base);
  void open_instance(const Item& item);
  void open_attributes(const Item& item);
  void open_tensor(const Item& item);
  void open_array(const Item& item);

  static bool is_pinned_function(PyObject* function);
  void open_function(const Item& item);
  void open_scopes(const Item& function, PyObject* code, const Item& globals, const Item& builtins);
  void open_closure(const Item& item, PyObject* code);
  void open_imports(const Item& function, const Vocabulary::Scope& scope);
  void open_c_callable(const Item& item);
  void open_class(const Item& item);
  const Slots& slots_of(PyTypeObject* type, Position from);
  void open_library_class(const Item& item);
  void open_user_class(const Item& item);
  void open_module(const Item& item);

  void learn(bool& fact) { names_grew_ = !std::exchange(fact, true) || names_grew_; }
  void add_name(PyObject* name);
  void add_strings(PyObject* value);
  void obey(Verdict verdict, const Item& item, const std::string& what);
  void forbid(std::span<const char* const> attributes, const Item& item, const char* what);
  void refuse(Position position, const std::string& cause, const char* remedy);

  Vocabulary& names_;
  GuardBuilder builder_;
  bool within_call_;
  Survey survey_;
  bool names_grew_ = false;
  std::deque<Item> queue_;
  std::unordered_map<PyObject*, uint8_t> opened_;      // a bit for each way
  std::set<std::pair<PyObject*, PyObject*>> entries_;  // (dict, name) pairs that are fully guarded
  std::unordered_map<PyTypeObject*, Slots> slots_;     // of each class that has been guarded
};

inline bool is_dunder(std::string_view name) {
  return name.starts_with("__") && name.ends_with("__");
}

// Whether `getattr` with a computed name is taken to reach it.
inline bool is_data_name(std::string_view name) {
  return !is_dunder(name) && name != "_abc_impl" && !name.starts_with("_finegrad");
}

}  // namespace finegrad::python
