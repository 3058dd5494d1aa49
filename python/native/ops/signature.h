// A Python signature, and the matching of a call's arguments to it. table.h gives the notation.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "native/ops/ops.h"

namespace finegrad::python {

inline constexpr size_t kMaxParameters = 12;

// The objects for a signature's parameters: first those that are passed on, in order.
struct Bound {
  std::array<PyObject*, kMaxParameters> values;
  nb::object packed;  // keeps alive the tuple made for a variadic parameter
};

class Signature {
 public:
  explicit Signature(std::string_view text);

  // How many parameters are passed on to the C++ function.
  size_t arity() const { return arity_; }
  // Where `bind` puts that parameter; -1 if there is none.
  int place_of(std::string_view name) const;

  // Whether the arguments are the parameters to pass on, as they stand.
  bool matches_exactly(const Arguments& arguments) const {
    return arguments.count == exact_count_ && arguments.keywords == nullptr;
  }
  // False if the arguments do not fit.
  bool bind(const Arguments& arguments, Bound& bound) const;

 private:
  enum class Role : uint8_t { Passed, Fixed, Applied };
  struct Parameter {
    PyObject* name;
    PyObject* fallback;  // its default; null if it is required
    Role role;
    size_t place;
  };

  void add_parameter(std::string_view text);
  const Parameter* find(PyObject* keyword) const;
  static bool put(const Parameter& parameter, PyObject* value, Bound& bound);

  std::vector<Parameter> parameters_;
  size_t arity_ = 0;
  size_t positional_ = kMaxParameters;  // how many may be given without a name
  size_t exact_count_ = SIZE_MAX;
  bool variadic_ = false;  // the last positional parameter is
};

// The non-empty pieces of `text` between separators, without leading spaces.
std::vector<std::string_view> split_text(std::string_view text, char separator);

}  // namespace finegrad::python
