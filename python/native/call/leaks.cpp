#include "native/call/leaks.h"

#include <structmember.h>

#include <unordered_set>

namespace finegrad::python {
namespace {

// Past this many objects, the collector's young generations are the quicker way.
constexpr size_t kNearby = 4000;

bool stands_in(PyObject* object) { return object != nullptr && unwrapped(object) != object; }

bool is_collectable(PyObject* object) { return PyObject_IS_GC(object) != 0; }

template <class F>
void for_each_referent(PyObject* holder, F visit) {
  const auto forward = [](PyObject* referent, void* context) {
    if (referent != nullptr) (*static_cast<F*>(context))(referent);
    return 0;
  };
  const traverseproc traverse = Py_TYPE(holder)->tp_traverse;
  if (is_collectable(holder) && traverse != nullptr) traverse(holder, forward, &visit);
}

void replace_at(PyObject*& place) {
  if (stands_in(place)) Py_SETREF(place, Py_NewRef(unwrapped(place)));
}

void replace_in_dict(nb::handle dict) {
  bool in_keys = false;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &key, &value) != 0;) {
    in_keys |= stands_in(key);
  }
  // A torch tensor has a hash of its own, so with such a key all go in anew, in their order.
  const nb::object items = own(PyDict_Items(dict.ptr()));
  if (in_keys) dict.attr("clear")();
  for (PyObject* item : items_of(items.ptr())) {
    key = items_of(item)[0];
    value = items_of(item)[1];
    if (in_keys) {
      dict[nb::handle(unwrapped(key))] = nb::handle(unwrapped(value));
    } else if (stands_in(value) && PyDict_SetItem(dict.ptr(), key, unwrapped(value)) != 0) {
      throw nb::python_error();
    }
  }
}

// For a set or a deque.
void refill(nb::handle container, const char* add_all) {
  const nb::object items = own(PySequence_List(container.ptr()));
  for (Py_ssize_t i = 0; i < Py_SIZE(items.ptr()); ++i) {
    replace_at(PySequence_Fast_ITEMS(items.ptr())[i]);
  }
  container.attr("clear")();
  container.attr(add_all)(items);
}

void replace_in_attributes(PyObject* object) {
  for (PyTypeObject* type = Py_TYPE(object); type != nullptr; type = type->tp_base) {
    for (const PyMemberDef* slot = type->tp_members; slot != nullptr && slot->name; ++slot) {
      if (slot->type != T_OBJECT_EX || (slot->flags & READONLY) != 0) continue;
      replace_at(*reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + slot->offset));
    }
  }
  if (Py_TYPE(object)->tp_dictoffset == 0 || PyType_Check(object)) return;
  replace_in_dict(own(PyObject_GenericGetDict(object, nullptr)));
}

// Drops what the interpreter has cached of the class under `base` whose attributes are in `dict`.
// No other class may be touched: from Python 3.13, one that has changed often is never cached
// again.
void invalidate_owner(PyObject* dict, PyTypeObject* base) {
  if (base->tp_dict == dict) PyType_Modified(base);
  const nb::object heirs = nb::handle(&PyType_Type).attr("__subclasses__")(nb::handle(base));
  for (PyObject* heir : items_of(heirs.ptr())) {
    if (as_type(heir)->tp_base == base) invalidate_owner(dict, as_type(heir));
  }
}

void replace_in(PyObject* holder) {
  static const nb::handle deque =
      nb::getattr(nb::module_::import_("collections"), "deque").release();
  if (is_list_or_tuple(holder)) {
    for (Py_ssize_t i = 0; i < Py_SIZE(holder); ++i) replace_at(PySequence_Fast_ITEMS(holder)[i]);
  } else if (PyDict_Check(holder)) {
    replace_in_dict(holder);
    // It may be a class's, whose attributes the interpreter caches without a reference.
    if (PyDict_GetItem(holder, FINEGRAD_NAME("__module__").ptr()) != nullptr) {
      invalidate_owner(holder, &PyBaseObject_Type);
    }
  } else if (PyCell_Check(holder)) {
    PyCell_Set(holder, nb::borrow(unwrapped(PyCell_GET(holder))).ptr());
  } else if (PySet_Check(holder)) {
    refill(holder, "update");
  } else if (PyObject_TypeCheck(holder, reinterpret_cast<PyTypeObject*>(deque.ptr()))) {
    refill(holder, "extend");
  }
  if (!PyTuple_CheckExact(holder) && !PyList_CheckExact(holder)) replace_in_attributes(holder);
}

// Visits objects breadth first.
class Search {
 public:
  explicit Search(const ObjectList& retired) : retired_(retired) {}

  bool done() const { return retired_.first() == nullptr; }

  void add(PyObject* object) {
    if (!is_collectable(object) || PyModule_Check(object) || PyType_Check(object)) return;
    if (seen_.insert(object).second) pending_.push_back(nb::borrow(object));
  }

  // Goes on until nothing is left to replace, or `budget` more objects have been visited.
  void follow(size_t budget) {
    for (; next_ < pending_.size() && budget > 0 && !done(); --budget) {
      PyObject* holder = pending_[next_++].ptr();
      if (is_real(holder) || is_library_function(holder)) continue;
      scan(holder, [&](PyObject* referent) { add(referent); });
    }
  }

  // The collector does not track a tuple or a dictionary that holds only plain objects, as which
  // native tensors count.
  static void scan_with_untracked(PyObject* holder) {
    std::vector<nb::object> untracked;
    scan(holder, [&](PyObject* referent) {
      if ((PyTuple_CheckExact(referent) || PyDict_CheckExact(referent)) &&
          PyObject_GC_IsTracked(referent) == 0) {
        untracked.push_back(nb::borrow(referent));
      }
    });
    for (const nb::object& inner : untracked) scan_with_untracked(inner.ptr());
  }

 private:
  template <class F>
  static void scan(PyObject* holder, const F& other) {
    bool holds_stand_in = false;
    for_each_referent(holder, [&](PyObject* referent) {
      holds_stand_in |= stands_in(referent);
      other(referent);
    });
    if (holds_stand_in) replace_in(holder);
  }

  static bool is_library_function(PyObject* object) {
    return PyCFunction_Check(object) || object == PyEval_GetBuiltins();
  }

  const ObjectList& retired_;
  std::unordered_set<PyObject*> seen_;
  std::vector<nb::object> pending_;
  size_t next_ = 0;
};

void search_collector(const Search& search) {
  const nb::object get_objects = nb::module_::import_("gc").attr("get_objects");
  for (int generation = 0; generation < 3 && !search.done(); ++generation) {
    const nb::object objects = get_objects(generation);
    for (PyObject* holder : items_of(objects.ptr())) {
      if (search.done()) return;
      Search::scan_with_untracked(holder);
    }
  }
}

}  // namespace

void claim_objects(State& state, PyObject* object, int depth) {
  if (is_native(object) && as_native(object)->real == nullptr) state.live.add(as_native(object));
  if (depth == 0 || !is_container(object)) return;
  for_each_referent(object, [&](PyObject* item) { claim_objects(state, item, depth - 1); });
}

void unwrap_items(PyObject* object, int depth) {
  if (depth == 0 || !is_container(object)) return;
  bool holds_stand_in = false;
  for_each_referent(object, [&](PyObject* item) {
    holds_stand_in |= stands_in(item);
    unwrap_items(item, depth - 1);
  });
  if (holds_stand_in) replace_in(object);
}

void replace_leaks(State& state, nb::handle result, bool search_everywhere) {
  if (state.retired.first() != nullptr) unwrap_items(result.ptr(), 1);
  Search search(state.retired);
  if (search.done()) return;
  const Quiet quiet;
  search.add(result.ptr());
  for (const nb::object& holder : state.holders) search.add(holder.ptr());
  search.follow(kNearby);
  if (search_everywhere && !search.done()) search_collector(search);
}

}  // namespace finegrad::python
