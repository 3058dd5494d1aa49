// What the files of the PyTorch source share.
#pragma once

#include <string_view>

#include "finegrad/track/log.h"
#include "native/tensor/python_api.h"

namespace finegrad::python {

// An attribute of the module `finegrad._track.pytorch`, looked up once.
#define FINEGRAD_TRACK_HELPER(name)                                                         \
  ([] {                                                                                     \
    static PyObject* const found =                                                          \
        nb::getattr(nb::module_::import_("finegrad._track.pytorch"), name).release().ptr(); \
    return nb::handle(found);                                                               \
  }())

// A file's name need not be valid Unicode.
inline track::Text intern(track::Log& log, nb::handle text) {
  const nb::object bytes = own(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace"));
  return log.intern({PyBytes_AS_STRING(bytes.ptr()), static_cast<size_t>(Py_SIZE(bytes.ptr()))});
}

inline int64_t int_of(nb::handle number) { return nb::cast<int64_t>(number); }

}  // namespace finegrad::python
