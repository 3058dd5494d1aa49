// What a source tells the log. Times are nanoseconds on the log's clock.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace finegrad::track {

// The position of a tensor, an op, a save or a line in its list.
using Id = uint32_t;
inline constexpr Id kNone = UINT32_MAX;

// A string that the log has interned. Zero is the empty one.
using Text = uint32_t;

// For a source that cannot see modules being called. The op is placed in the module of a parameter
// that it reads or else, in forward, in the one that holds the ops before and after it.
inline constexpr Text kInferred = kNone - 1;

// The path of the module that holds the one, or the parameter, at `path`.
constexpr std::string_view parent_of(std::string_view path) {
  const size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string_view::npos ? 0 : dot);
}

// A model's buffers and an optimizer's state count as parameters.
enum class Kind : uint8_t { Input, Parameter, Activation, Gradient };
inline constexpr int kKindCount = 4;

enum class Phase : uint8_t { Forward, Backward, Optimizer };
enum class Mode : uint8_t { Read, Write };

// What the search for slow loops must know of an op, beyond its size.
enum class Trait : uint8_t {
  Plain,
  View,        // touches no values
  ScalarRead,  // takes a value out of a tensor
  ZeroFill,    // makes a gradient that is zero but for a part
  Native,      // ran in finegrad, where a tiny op is cheap
};

constexpr std::string_view name_of(Kind kind) {
  constexpr std::string_view kNames[] = {"input", "parameter", "activation", "gradient"};
  return kNames[static_cast<int>(kind)];
}
constexpr std::string_view name_of(Phase phase) {
  constexpr std::string_view kNames[] = {"forward", "backward", "optimizer"};
  return kNames[static_cast<int>(phase)];
}
constexpr std::string_view name_of(Mode mode) { return mode == Mode::Read ? "read" : "write"; }

// A storage, described by the first tensor that was seen of it.
struct TensorEvent {
  std::vector<int64_t> shape = {};
  int64_t bytes = 0;
  Text dtype = 0;
  Text device = 0;  // "cpu", "cuda:0"
  Kind kind = Kind::Input;
  // Whether the first op that writes it made it. If not, it is older than the log.
  bool is_result = false;
};

struct OpEvent {
  int64_t start = 0, end = 0;
  // What the program spent between the op before and this one, without the tracker's own work.
  int64_t lead = 0;
  // The autograd node that a forward op made, or that a backward op belongs to; 0 for none. Of
  // several ops with one number, the first made the node.
  uint64_t node = 0;
  int64_t elements = 0;  // in its largest operand or result
  // In backward, the node's name. Consecutive ops of one node and name are reported as one, if
  // they are in backward or `Trait::Native`.
  Text name = 0;
  // The path in the model. A node's backward leaves it kNone, and takes this and `line` from the
  // op that made the node.
  Text module = kNone;
  Id line = kNone;
  Phase phase = Phase::Forward;
  Trait trait = Trait::Plain;
};

// A line of the user's code, reached through one chain of calls.
struct LineEvent {
  Text file = 0;
  Text code = 0;
  Text function = 0;
  int32_t number = 0;
  int32_t function_line = 0;  // where the function is defined
  int32_t loop = 0;           // where the innermost loop around it starts, in that function; or 0
  Id caller = kNone;
};

}  // namespace finegrad::track
