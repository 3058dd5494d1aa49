// What the tracker knows of each of PyTorch's ops, from `describe_operator` in
// `finegrad._track.pytorch`.
#pragma once

#include <nanobind/stl/string.h>

#include "native/track/support.h"

namespace finegrad::python {

struct Operator {
  nb::object op;  // keeps its address from being reused
  nb::object kernel;
  std::string name;
  track::Trait trait;
  nb::object written, unread;  // sets of positions and of keywords
  int64_t writes_if;           // the position of a flag without which it writes none, or -1

  // Takes an overload or its name. The result lasts as long as the process.
  static const Operator& of(nb::handle op) {
    static auto& known = *new std::unordered_map<const PyObject*, Operator>;
    if (const auto found = known.find(op.ptr()); found != known.end()) return found->second;
    const nb::object is = FINEGRAD_TRACK_HELPER("describe_operator")(op);
    Operator made{nb::borrow(op),
                  is.attr("kernel"),
                  nb::cast<std::string>(is.attr("name")),
                  static_cast<track::Trait>(int_of(is.attr("trait"))),
                  is.attr("written"),
                  is.attr("unread"),
                  int_of(is.attr("writes_if"))};
    return known.try_emplace(op.ptr(), std::move(made)).first->second;
  }

  bool writes(nb::handle place, const Arguments& arguments) const {
    if (writes_if >= 0 && arguments.values[writes_if] != Py_True) return false;
    return PySet_Contains(written.ptr(), place.ptr()) == 1;
  }
  bool reads(nb::handle place) const {
    return trait != track::Trait::View && PySet_Contains(unread.ptr(), place.ptr()) == 0;
  }
};

}  // namespace finegrad::python
