// How a row of the op table is written:
//
//   def("transpose swapaxes", "input, dim0, dim1", transpose);
//
// Names: `sum` is both torch.sum and Tensor.sum, and `.view` only a method or property; `torch.`,
// `F.`, `linalg.` and `special.` name a module. A name that this PyTorch lacks is skipped.
//
// The signature is PyTorch's, in Python's syntax. Its parameters are converted to the types of the
// C++ function's, in order. One marked `~` is not passed on, and must have its default. `*size`
// takes one list or the remaining arguments. `requires_grad` and `inplace` are applied to the
// result, and are not passed on either.
//
// Rows of one name are tried in order, and if none takes the arguments PyTorch runs the op. A row
// declines by returning an undefined tensor or a null object. If it returns void it has written to
// its first argument, which is then the result.
#pragma once

#include <string>
#include <tuple>

#include "native/tensor/convert.h"

namespace finegrad::python {

// Shortens the rows.
using In = const Tensor&;

enum class Trait : uint8_t {
  None,
  HasInPlace,     // `name_` exists too, and writes the result to the first argument
  InPlace,        // this is that second form
  MayReturnSelf,  // a result that is the first argument's tensor is its very object
  NamedTuple,     // the results go in PyTorch's named tuple for this op
};

// A C++ function behind its argument conversions.
struct Body {
  // A new reference, or null if the function declines or an argument is not of its type.
  PyObject* (*invoke)(void (*function)(), PyObject* const* values);
  void (*function)();
  size_t arity;
};

void add_row(std::string_view names, std::string_view signature, Body body, Trait trait);

// What holds a parsed argument.
template <class V>
struct Parsed {
  V value{};
};
template <>
struct Parsed<Tensor> {
  TensorArgument value;
};
template <>
struct Parsed<Scalar> {
  Scalar value = false;
};
template <class V>
struct Parsed<std::span<const V>> {
  std::vector<V> value;
};

template <class R, class... P, size_t... I>
PyObject* invoke(R (*function)(P...), PyObject* const* values, std::index_sequence<I...> /*at*/) {
  std::tuple<Parsed<std::remove_cvref_t<P>>...> parsed;
  if (!(parse(values[I], std::get<I>(parsed).value) && ...)) return nullptr;
  if constexpr (std::is_void_v<R>) {
    function(std::get<I>(parsed).value...);
    return Py_NewRef(values[0]);
  } else {
    R result = function(std::get<I>(parsed).value...);
    if constexpr (std::same_as<R, Tensor>) {
      if (!result.defined()) return nullptr;
    }
    return to_python(std::move(result));
  }
}

template <class R, class... P>
Body body_of(R (*function)(P...)) {
  const auto call = [](void (*erased)(), PyObject* const* values) {
    return invoke(reinterpret_cast<R (*)(P...)>(erased), values, std::index_sequence_for<P...>());
  };
  return {call, reinterpret_cast<void (*)()>(function), sizeof...(P)};
}

// `function` is a function or a lambda without captures.
template <class F>
void def(std::string_view names, std::string_view signature, F function,
         Trait trait = Trait::None) {
  add_row(names, signature, body_of(+function), trait);
}

// False for a function that someone has put in the place of PyTorch's.
bool is_pytorchs(nb::handle function);

// Each adds the rows of one file.
void def_attributes();
void def_composites();
void def_elementwise();
void def_factories();
void def_indexing();
void def_linalg();
void def_nn();
void def_random();
void def_reductions();
void def_shapes();

}  // namespace finegrad::python
