// The memory curve of a log, and what its peak is made of.
#include <algorithm>
#include <map>

#include "finegrad/track/analysis.h"

namespace finegrad::track {
namespace {

using What = Journal::What;

struct Change {
  Id tensor;
  bool is_birth;
  int64_t time;
};

// Every birth and death, in the order in which the program caused them. Times alone could not give
// that order, since a device's are equal for all that happens between two of its ops.
//
// A tensor that no op was seen to make counts from the start of the log if it is a parameter or a
// gradient. So does an input that outlives the log, but only from the start of the forward pass
// that first met it. One that dies is likely a batch that was just loaded, and counts from its use.
class Changes {
 public:
  Changes(const Journal& journal, const Report& report)
      : journal_(journal), report_(report), is_born_(report.tensors.size()) {
    for (Id id = 0; id < report.tensors.size(); ++id) {
      if (report.tensors[id].op.empty() && report.tensors[id].kind != Kind::Input) meet(id);
    }
    for (const Journal::Entry& entry : journal.entries) follow(entry);
    for (Id id = 0; id < report.tensors.size(); ++id) meet(id);
    end_pass();
  }

  const std::vector<Change>& list() const { return list_; }

 private:
  void follow(const Journal::Entry& entry) {
    if (entry.what == What::Op) {
      const Journal::Op& op = journal_.ops[entry.id];
      if (op.phase == Phase::Forward && phase_ != Phase::Forward) {
        end_pass();
        pass_start_ = op.start;
      }
      phase_ = op.phase;
      op_start_ = op.start;
    } else if (entry.what == What::Read || entry.what == What::Write) {
      meet(entry.id);
    } else if (entry.what == What::Free) {
      meet(entry.id);
      pass_.push_back({entry.id, false, *report_.tensors[entry.id].freed});
    }
  }

  void meet(Id id) {
    if (is_born_[id]) return;
    is_born_[id] = true;
    const TensorRecord& tensor = report_.tensors[id];
    if (!tensor.op.empty() || (tensor.kind == Kind::Input && tensor.freed)) {
      pass_.push_back({id, true, op_start_});
    } else {
      list_.push_back({id, true, pass_start_});
    }
  }

  void end_pass() {
    list_.insert(list_.end(), pass_.begin(), pass_.end());
    pass_.clear();
  }

  const Journal& journal_;
  const Report& report_;
  std::vector<bool> is_born_;
  std::vector<Change> list_, pass_;
  Phase phase_ = Phase::Forward;
  int64_t pass_start_ = 0, op_start_ = 0;
};

std::string_view fullest_device(const std::vector<Change>& changes, const Report& report) {
  std::map<std::string_view, int64_t> in_use;
  std::string_view fullest = "cpu";
  int64_t most = 0;
  for (const Change& change : changes) {
    const TensorRecord& tensor = report.tensors[change.tensor];
    const int64_t bytes = in_use[tensor.device] += change.is_birth ? tensor.nbytes : -tensor.nbytes;
    if (bytes > most) {
      most = bytes;
      fullest = tensor.device;
    }
  }
  return fullest;
}

void list_peak(std::span<const Change> until_peak, Report& report) {
  std::vector<bool> is_alive(report.tensors.size());
  for (const Change& change : until_peak) is_alive[change.tensor] = change.is_birth;
  Peak& peak = report.peak;
  for (Id id = 0; id < report.tensors.size(); ++id) {
    const TensorRecord& tensor = report.tensors[id];
    if (!is_alive[id] || tensor.device != report.device) continue;
    peak.tensors.push_back(id);
    if (tensor.kind == Kind::Activation && tensor.saved()) peak.saved_bytes += tensor.nbytes;
  }
  std::stable_sort(peak.tensors.begin(), peak.tensors.end(),
                   [&](Id a, Id b) { return report.tensors[a].nbytes > report.tensors[b].nbytes; });
}

}  // namespace

void measure_memory(const Journal& journal, Report& report) {
  const Changes changes(journal, report);
  report.device = fullest_device(changes.list(), report);

  MemoryPoint point;
  size_t count = 0, count_at_peak = 0;
  bool was_birth = false;
  for (const Change& change : changes.list()) {
    ++count;
    const TensorRecord& tensor = report.tensors[change.tensor];
    if (tensor.device != report.device) continue;
    const bool joins =
        !report.memory.empty() && change.time <= point.time && change.is_birth == was_birth;
    was_birth = change.is_birth;
    point.time = std::max(point.time, change.time);
    point.bytes[static_cast<int>(tensor.kind)] += change.is_birth ? tensor.nbytes : -tensor.nbytes;
    (joins ? report.memory.back() : report.memory.emplace_back()) = point;
    if (point.total() > report.peak.total()) {
      static_cast<MemoryPoint&>(report.peak) = point;
      count_at_peak = count;
    }
  }
  list_peak(std::span(changes.list()).first(count_at_peak), report);
}

}  // namespace finegrad::track
