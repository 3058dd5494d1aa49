// Straight-line code in PyTorch's ops: what an export is, before the host makes a module of it.
//
// Reading order: `call` and `program` export a recorded call and a single program. `translate`
// batches a trace and turns each step into ops, with `products` and `routines`. `memory` knows
// which tensor holds each value, and `blocks`, `picks` and `views` turn the addresses of a
// `walk` into slices and indices. `terms` and `elementwise` are operands and their arithmetic, and
// `writer` collects the statements.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "finegrad/trace/trace.h"

namespace finegrad::exporting {

using Shape = std::vector<int64_t>;

// The result of an earlier statement.
struct Name {
  Id id;
};
// Something of Python's by its dotted name, or the device of the inputs if that is empty.
struct Global {
  std::string path;
};
struct Slice {
  std::optional<int64_t> start = {}, stop = {}, step = {};
};

struct Argument {
  using Tuple = std::vector<Argument>;

  Argument() = default;
  Argument(Name name) : value(name) {}
  Argument(Global global) : value(std::move(global)) {}
  Argument(Slice slice) : value(slice) {}
  Argument(Scalar number) : value(number) {}
  Argument(bool truth) : value(Scalar(truth)) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Argument(T number) : value(Scalar(number)) {}
  Argument(const char* text) : value(std::string(text)) {}
  Argument(Tuple items) : value(std::move(items)) {}
  Argument(const Shape& sizes) : value(Tuple(sizes.begin(), sizes.end())) {}
  Argument(DType dtype) : value(Global{"torch." + std::string(name_of(dtype))}) {}

  std::variant<std::monostate, Name, Global, Slice, Scalar, std::string, Tuple> value;
};

using Arguments = std::vector<Argument>;
using Keywords = std::vector<std::pair<std::string, Argument>>;

struct Listing;

struct Statement {
  enum class Kind : uint8_t {
    Input,    // number `number` of the listing's
    Table,    // `bytes`, row-major
    Call,     // of a function by its dotted name, or of a method if `target` starts with a dot
    Check,    // raises `target` unless its argument is true
    Routine,  // of the host's, `number` times; see `translate_routine`
    Attach,   // gives values a history; see `Backward`
  };
  // The gradients of an Attach whose arguments are (values, inputs, saved), when those of its
  // values arrive that `seeded` marks. The listing takes one gradient for each value and then the
  // saved tensors, and gives one gradient, or None, for each input.
  struct Backward {
    std::vector<bool> seeded;
    std::shared_ptr<const Listing> listing;
  };

  Kind kind = Kind::Call;
  std::string target = {};
  Arguments arguments = {};
  Keywords keywords = {};
  Shape shape = {};
  DType dtype = DType::Bool;
  int64_t number = 0;
  uint32_t place = 0;  // in the user's code
  std::vector<std::byte> bytes = {};
  std::shared_ptr<const finegrad::Routine> routine = {};
  std::vector<Backward> backwards = {};
};

struct Listing {
  std::vector<Statement> statements;
  Arguments results;
};

}  // namespace finegrad::exporting
