// The report in Chrome's Trace Event Format, which Perfetto reads.
//
// Slices on one track must nest, so an op that overlaps another goes on a further track. An arrow
// belongs to the slice that encloses its time.
#include <algorithm>
#include <map>

#include "finegrad/track/show/writers.h"

namespace finegrad::track {
namespace {

enum Process : uint8_t { kOps = 1, kSavedTensors };

// A viewer draws every track, and an op may have thousands of operands.
constexpr size_t kTensorTracks = 200, kOperandsNamed = 8;
// Long enough to have a moment that no neighbour shares.
constexpr int64_t kShortestSlice = 2;

struct Track {
  Process process;
  size_t thread;
};

std::string microseconds(int64_t nanoseconds) {
  return std::to_string(nanoseconds / 1000) + "." +
         std::to_string(1000 + nanoseconds % 1000).substr(1);
}

class TraceWriter {
 public:
  TraceWriter(const Report& report, Output& out)
      : report_(report), out_(out), threads_(report.ops.size()), operands_(report.ops.size()) {
    for (const TensorRecord& tensor : report.tensors) {
      for (const Access& access : tensor.accesses) {
        operands_[access.op_id].emplace_back(&tensor, access.mode);
      }
    }
  }

  void write() {
    out_ << R"({"displayTimeUnit":"ns","otherData":{"producer":"finegrad","version":1,)"
         << R"("truncated":)" << (report_.truncated ? "true" : "false") << R"(},"traceEvents":[)";
    label("process_name", {kOps, 0}, "ops");
    label("process_name", {kSavedTensors, 0}, "tensors by bytes x idle time");
    for (const Id id : ops_in_order(report_)) write_op(id);
    for (const TensorRecord& tensor : report_.tensors) write_arrows(tensor);
    for (const MemoryPoint& point : memory_curve(report_)) write_memory(point);
    size_t thread = 0;
    for (const Id id : heaviest_tensors(report_, kTensorTracks)) {
      write_life(report_.tensors[id], {kSavedTensors, ++thread});
    }
    out_ << "\n]}\n";
  }

 private:
  struct Lane {
    size_t thread;
    int64_t free_from;
  };

  // Leaves the event's object open.
  Output& event(std::string_view type, std::string_view name, Track track, int64_t time) {
    return out_ << comma_() << "\n{\"ph\":\"" << type << R"(","name":)" << json_string(name)
                << R"(,"pid":)" << int{track.process} << R"(,"tid":)" << track.thread << R"(,"ts":)"
                << microseconds(time);
  }

  Output& slice(std::string_view name, std::string_view category, Track track, int64_t start,
                int64_t end) {
    return event("X", name, track, start)
           << R"(,"dur":)" << microseconds(end - start) << R"(,"cat":")" << category << "\"";
  }

  void label(std::string_view what, Track track, std::string_view name) {
    event("M", what, track, 0) << R"(,"args":{"name":)" << json_string(name) << "}}";
  }

  static int64_t end_of(const OpRecord& op) { return std::max(op.end, op.start + kShortestSlice); }

  size_t thread_for(const OpRecord& op) {
    std::vector<Lane>& lanes = lanes_[{op.phase, op.on_device}];
    auto lane = std::ranges::find_if(lanes, [&](Lane l) { return l.free_from <= op.start; });
    if (lane == lanes.end()) {
      lane = lanes.insert(lane, {++thread_count_, 0});
      label("thread_name", {kOps, lane->thread},
            std::string(name_of(op.phase)) + (op.on_device ? " on the device" : ""));
    }
    lane->free_from = end_of(op);
    return lane->thread;
  }

  void write_op(Id id) {
    const OpRecord& op = report_.ops[id];
    threads_[id] = thread_for(op);
    slice(op.name, name_of(op.phase), {kOps, threads_[id]}, op.start, end_of(op))
        << R"(,"args":{"module":)" << json_string(op.module) << R"(,"reads":)"
        << operands(id, Mode::Read) << R"(,"writes":)" << operands(id, Mode::Write) << "}}";
  }

  std::string operands(Id op, Mode mode) const {
    std::string names;
    size_t count = 0;
    for (const auto& [tensor, used] : operands_[op]) {
      if (used != mode || ++count > kOperandsNamed) continue;
      names.append(count > 1 ? ", " : "").append(tensor->name);
    }
    if (count > kOperandsNamed) names += " and " + std::to_string(count - kOperandsNamed) + " more";
    return json_string(names);
  }

  void write_arrows(const TensorRecord& tensor) {
    const auto end_at = [&](std::string_view type, Id op) -> Output& {
      return event(type, tensor.name, {kOps, threads_[op]}, report_.ops[op].start + 1)
             << R"(,"cat":"saved","id":)" << arrow_count_;
    };
    for (const SaveRecord& save : tensor.saves) {
      if (save.op_id == kNone || save.reader_id == kNone) continue;
      ++arrow_count_;
      end_at("s", save.op_id) << "}";
      end_at("f", save.reader_id) << R"(,"bp":"e"})";
    }
  }

  void write_memory(const MemoryPoint& point) {
    event("C", "memory", {kOps, 0}, point.time) << R"(,"args":{"bytes":)" << point.total() << "}}";
    event("C", "bytes of", {kOps, 0}, point.time) << R"(,"args":{)";
    Separator comma;
    for (int kind = 0; kind < kKindCount; ++kind) {
      out_ << comma() << "\"" << name_of(static_cast<Kind>(kind)) << "\":" << point.bytes[kind];
    }
    out_ << "}}";
  }

  void write_life(const TensorRecord& tensor, Track track) {
    const int64_t end = std::max(tensor.freed.value_or(report_.duration), tensor.started);
    label("thread_name", track, tensor.name);
    slice(tensor.name, name_of(tensor.kind), track, tensor.started, end)
        << R"(,"args":{"nbytes":)" << tensor.nbytes << R"(,"shape":")" << format_shape(tensor)
        << R"(","dtype":)" << json_string(tensor.dtype) << R"(,"module":)"
        << json_string(tensor.module) << R"(,"op":)" << json_string(tensor.op) << R"(,"saved_by":)"
        << json_string(savers(tensor)) << "}}";
    if (!tensor.idle) return;
    const int64_t from = std::max(tensor.idle->from, tensor.started + 1);
    const int64_t until = std::min(tensor.idle->until, end);
    if (from < until) slice("idle", "idle", track, from, until) << "}";
  }

  const Report& report_;
  Output& out_;
  Separator comma_;
  std::map<std::pair<Phase, bool>, std::vector<Lane>> lanes_;
  std::vector<size_t> threads_;                                              // for each op
  std::vector<std::vector<std::pair<const TensorRecord*, Mode>>> operands_;  // for each op
  size_t thread_count_ = 0, arrow_count_ = 0;
};

}  // namespace

void write_trace(const Report& report, Output& out) { TraceWriter(report, out).write(); }

}  // namespace finegrad::track
