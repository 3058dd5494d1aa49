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

// Lets an object that is being freed be used once more, as Python does for a finaliser.
class Revived {
 public:
  explicit Revived(PyObject* object) : object_(object) {
    Py_SET_REFCNT(object, Py_REFCNT(object) + 1);
  }
  Revived(const Revived&) = delete;
  Revived& operator=(const Revived&) = delete;
  ~Revived() { Py_SET_REFCNT(object_, Py_REFCNT(object_) - 1); }

 private:
  PyObject* object_;
};

}  // namespace finegrad::python
