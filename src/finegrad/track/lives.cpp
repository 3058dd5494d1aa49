// Follows each tensor through the journal: what made it, touched it, saved it and when it died.
#include <algorithm>
#include <map>

#include "finegrad/track/analysis.h"

namespace finegrad::track {
namespace {

using What = Journal::What;

class Follower {
 public:
  Follower(const Journal& journal, const Origins& origins, Report& report)
      : journal_(journal),
        origins_(origins),
        report_(report),
        places_(journal.saves.size()),
        is_waiting_(journal.tensors.size()) {}

  void run() {
    for (const Journal::Tensor& tensor : journal_.tensors) add_tensor(tensor);
    for (const Journal::Entry& entry : journal_.entries) follow(entry);
    for (size_t id = 0; id < journal_.saves.size(); ++id) name_saver(static_cast<Id>(id));
    for (size_t id = 0; id < report_.tensors.size(); ++id) finish(static_cast<Id>(id));
  }

 private:
  std::string_view text(Text id) const { return (*journal_.texts)[id]; }

  void add_tensor(const Journal::Tensor& tensor) {
    TensorRecord& record = report_.tensors.emplace_back();
    record.name = text(tensor.name);
    record.shape = tensor.shape;
    record.dtype = text(tensor.dtype);
    record.device = text(tensor.device);
    record.nbytes = tensor.bytes;
    record.kind = tensor.kind;
  }

  void follow(const Journal::Entry& entry) {
    switch (entry.what) {
      case What::Op:
        return begin_op(entry.id);
      case What::Read:
        return read(entry.id, op_->end);
      case What::Write:
        return write(entry.id);
      case What::Save:
        return save(entry.id, entry.time);
      case What::Unpack:
        return unpack(entry.id, entry.time);
      case What::LetGo:
        return report_.turns.push_back({Turn::What::LetGo, entry.id});
      case What::Free:
        return free(entry.id, entry.time);
      case What::Step:
        return report_.step_ends.push_back(std::max(entry.time, device_time_));
    }
  }

  // A device runs behind the host, so to its tensors "now" is the end of the last op it was given.
  int64_t time_for(Id tensor, int64_t host_time) const {
    return device_time_ > 0 && report_.tensors[tensor].device != "cpu" ? device_time_ : host_time;
  }

  void begin_op(Id id) {
    const Journal::Op& op = journal_.ops[id];
    const bool continues = op_ != nullptr && op.is_derivative() == op_->is_derivative() &&
                           (op.is_derivative() || op.trait == Trait::Native) && op.node != 0 &&
                           op.node == op_->node && op.name == op_->name;
    op_ = &op;
    if (op.on_device) device_time_ = std::max(device_time_, op.end);
    if (!continues) {
      report_.ops.push_back(
          {text(op.name), origins_.module(id), op.phase, op.on_device, op.start, op.end});
    } else if (OpRecord& run = report_.ops.back(); op.on_device == run.on_device) {
      run.end = std::max(run.end, op.end);
    } else if (op.on_device) {
      run = {run.name, run.module, run.phase, true, op.start, op.end};
    }
    records_.push_back(static_cast<Id>(report_.ops.size() - 1));
    if (op.is_derivative() && op.trait != Trait::View) read_unpacked();
  }

  void touch(Id tensor, Mode mode, int64_t end) {
    TensorRecord& record = report_.tensors[tensor];
    if (is_waiting_[tensor] && op_->is_derivative()) end_idle(tensor, op_->start);
    for (auto access = record.accesses.rbegin(); access != record.accesses.rend(); ++access) {
      if (access->op_id != records_.back()) break;
      if (access->mode != mode) continue;
      access->end = std::max(access->end, end);
      return;
    }
    const OpRecord& op = report_.ops.back();
    record.accesses.push_back(
        {op.phase, mode, op.name, op.module, op_->start, end, records_.back()});
  }

  void write(Id tensor) {
    TensorRecord& record = report_.tensors[tensor];
    if (journal_.tensors[tensor].is_result && record.op.empty()) {
      record.op = report_.ops.back().name;
      record.module = report_.ops.back().module;
      record.started = op_->start;
      record.finished = op_->end;
      report_.turns.push_back({Turn::What::Made, tensor});
    }
    touch(tensor, Mode::Write, op_->end);
    if (!record.op.empty() && record.accesses.front().op_id == records_.back()) {
      record.finished = op_->end;
    }
  }

  void save(Id id, int64_t time) {
    const Journal::Save& save = journal_.saves[id];
    TensorRecord& record = report_.tensors[save.tensor];
    if (!record.saved()) is_waiting_[save.tensor] = true;
    places_[id] = static_cast<Id>(record.saves.size());
    SaveRecord& made = record.saves.emplace_back();
    made.order = save.is_hooked ? kNone : plain_saves_++;
    made.time = time_for(save.tensor, time);
    report_.turns.push_back({Turn::What::Saved, save.tensor, places_[id]});
  }

  SaveRecord& record_of(Id save) {
    return report_.tensors[journal_.saves[save].tensor].saves[places_[save]];
  }

  void unpack(Id id, int64_t time) {
    const Journal::Save& save = journal_.saves[id];
    if (SaveRecord& record = record_of(id); !record.reused) {
      record.reused = time_for(save.tensor, time);
      report_.turns.push_back({Turn::What::Unpacked, save.tensor, places_[id]});
    }
    unpacked_.emplace(save.tensor, id);
  }

  // Even if no kernel then reads it, the node needed the tensor to be there.
  void read_unpacked() {
    while (!unpacked_.empty()) read(unpacked_.begin()->first, op_->start);
  }

  void read(Id tensor, int64_t end) {
    const auto [first, last] = unpacked_.equal_range(tensor);
    if (is_waiting_[tensor] && first != last) end_idle(tensor, op_->start);
    for (auto unpacked = first; unpacked != last; ++unpacked) {
      if (SaveRecord& save = record_of(unpacked->second); save.reader_id == kNone) {
        save.reader_id = records_.back();
        save.reused = op_->start;
      }
    }
    unpacked_.erase(first, last);
    touch(tensor, Mode::Read, end);
  }

  void free(Id tensor, int64_t time) {
    TensorRecord& record = report_.tensors[tensor];
    record.freed = std::max(time_for(tensor, time), record.finished);
    if (is_waiting_[tensor]) end_idle(tensor, *record.freed);
    unpacked_.erase(tensor);
    report_.turns.push_back({Turn::What::Freed, tensor});
  }

  void end_idle(Id tensor, int64_t time) {
    TensorRecord& record = report_.tensors[tensor];
    const int64_t from =
        record.accesses.empty() ? record.saves[0].time : record.accesses.back().end;
    record.idle = Idle{from, std::max(from, time)};
    is_waiting_[tensor] = false;
  }

  void name_saver(Id id) {
    const Id maker = origins_.maker(journal_.saves[id].node);
    SaveRecord& save = record_of(id);
    if (maker != kNone) save.op_id = records_[maker];
    const Id saver = maker != kNone ? save.op_id : stand_in_for_saver(id);
    if (saver == kNone) return;
    save.op = report_.ops[saver].name;
    save.module = report_.ops[saver].module;
  }

  // A checkpoint ends its second forward before the last op runs. That op's node reads next.
  Id stand_in_for_saver(Id id) {
    if (!journal_.saves[id].is_hooked) return kNone;
    const std::vector<Access>& accesses = report_.tensors[journal_.saves[id].tensor].accesses;
    const auto next = std::ranges::upper_bound(accesses, record_of(id).time, {}, &Access::start);
    return next != accesses.end() && next->phase == Phase::Backward ? next->op_id : kNone;
  }

  void finish(Id id) {
    if (is_waiting_[id]) end_idle(id, report_.duration);
    TensorRecord& record = report_.tensors[id];
    if (const Text home = journal_.tensors[id].module; home != kNone) record.module = text(home);
    if (!record.name.empty()) return;
    if (!record.module.empty()) record.name.append(record.module).push_back(':');
    record.name.append(record.op.empty() ? name_of(record.kind) : record.op);
    if (const int count = ++namesakes_[record.name]; count > 1) {
      record.name.append("#").append(std::to_string(count));
    }
  }

  const Journal& journal_;
  const Origins& origins_;
  Report& report_;
  const Journal::Op* op_ = nullptr;
  std::vector<Id> records_;         // for each op of the journal, its place in the report
  std::vector<Id> places_;          // for each save, its place among its tensor's
  std::vector<bool> is_waiting_;    // for each tensor: saved, and not yet used by backward
  std::multimap<Id, Id> unpacked_;  // saves by their tensors, until an op reads those
  std::unordered_map<std::string, int> namesakes_;
  int64_t device_time_ = 0;
  Id plain_saves_ = 0;
};

}  // namespace

void follow_lives(const Journal& journal, const Origins& origins, Report& report) {
  report.tensors.reserve(journal.tensors.size());
  Follower(journal, origins, report).run();
}

}  // namespace finegrad::track
