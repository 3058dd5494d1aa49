// What a log shows once it is analysed. Times are nanoseconds since tracking began.
//
// Every string_view points into `Report::texts`, and every Id is a position in a list of the
// report.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "finegrad/track/events.h"

namespace finegrad::track {

class Log;

// A forward op, or one run of a backward node.
struct OpRecord {
  std::string_view name;
  std::string_view module;  // empty for the model itself and for what lies outside it
  Phase phase = Phase::Forward;
  bool on_device = false;  // its times are a device's
  int64_t start = 0, end = 0;
};

struct Access {
  Phase phase = Phase::Forward;
  Mode mode = Mode::Read;
  std::string_view op;
  std::string_view module;
  int64_t start = 0, end = 0;
  Id op_id = kNone;
};

// One of autograd's claims on a tensor.
struct SaveRecord {
  // How many saves, of any tensor, came before it. Those that a hook of the user's keeps are not
  // counted, and have kNone.
  Id order = 0;
  std::string_view op;
  std::string_view module;
  int64_t time = 0;
  Id op_id = kNone;               // kNone if the op was not seen
  std::optional<int64_t> reused;  // when backward first unpacked it
  Id reader_id = kNone;           // the op that did
};

// A stretch of time in which nothing touched a saved tensor.
struct Idle {
  int64_t from = 0, until = 0;
  int64_t length() const { return until - from; }
};

// A storage. Views count as their base.
struct TensorRecord {
  std::string name;  // the user's, a parameter's path, or made from `module` and `op`
  std::vector<int64_t> shape;
  std::string_view dtype;
  std::string_view device;
  int64_t nbytes = 0;
  Kind kind = Kind::Input;
  std::string_view module;
  std::string_view op;                // that made it; empty if it is older than the log
  int64_t started = 0, finished = 0;  // that op's times, or zero
  std::optional<int64_t> freed;       // empty if it outlived the log
  std::vector<Access> accesses;       // in order
  std::vector<SaveRecord> saves;      // in order
  // From the last forward use to the first backward use or, if none came, to the end of its life
  // or of the log. Empty if it was not saved.
  std::optional<Idle> idle;

  bool saved() const { return !saves.empty(); }
};

// The memory in use from `time` until the next point.
struct MemoryPoint {
  int64_t time = 0;
  std::array<int64_t, kKindCount> bytes = {};  // by Kind

  int64_t total() const { return bytes[0] + bytes[1] + bytes[2] + bytes[3]; }
};

struct Peak : MemoryPoint {
  int64_t saved_bytes = 0;  // of the activations, those that are saved
  std::vector<Id> tensors;  // alive then, largest first
};

// A change in who holds a tensor. Turns are in the program's order, which times cannot give: a
// device has a clock of its own. Only a save's first unpack is one.
struct Turn {
  enum class What : uint8_t { Made, Saved, LetGo, Unpacked, Freed };
  What what;
  Id tensor;
  Id save = kNone;  // among the tensor's
};

// Time inside ops. The totals include the modules within; those of "" are the whole log's.
struct ModuleTime {
  std::string_view path;
  int64_t forward = 0, backward = 0;
  int64_t own_forward = 0, own_backward = 0;
};

struct SourceLine {
  std::string_view file;
  int32_t number = 0;
};

// A line of the user's that finegrad would speed up. Counts cover the whole log, and those too
// low to matter are zero.
struct SlowLine {
  SourceLine line;
  std::string_view code;
  int64_t tiny_ops = 0;
  int64_t scalar_reads = 0;
  int64_t zero_fills = 0;
  int64_t zero_fill_elements = 0;
  int64_t time = 0;  // forward and backward
  double share = 0;  // of the step, from 0 to 1
  // The function that holds the loop. Empty if the loop is at the top level of `definition.file`.
  std::string_view function;
  SourceLine definition;

  // What the line does too often, and what to do about it. Each is plain text on one line.
  std::string finding() const;
  std::string advice() const;
};

struct Report {
  std::vector<TensorRecord> tensors;  // in the order in which they were met
  std::vector<OpRecord> ops;          // in the order in which they ended
  std::string_view device;            // the one with the highest peak; `memory` and `peak` are its
  std::vector<MemoryPoint> memory;    // times never decrease
  Peak peak;
  std::vector<ModuleTime> modules;   // each before those within it
  std::vector<Turn> turns;           // for planning to offload
  std::vector<SlowLine> slow_lines;  // largest share first
  std::vector<int64_t> step_ends;    // empty unless the source saw steps end
  int64_t duration = 0;              // no time in the report is later
  int64_t events = 0;
  bool truncated = false;  // recording stopped at the cap
  std::shared_ptr<const std::deque<std::string>> texts;
};

// Takes time about linear in the log, which may still be recording.
Report analyse(const Log& log);

}  // namespace finegrad::track
