#include "finegrad/track/offload/timeline.h"

#include <algorithm>
#include <utility>

namespace finegrad::track {
namespace {

class Reader {
 public:
  explicit Reader(const Report& report) : report_(report), lives_(report.tensors.size()) {}

  Timeline read() && {
    for (const Turn& turn : report_.turns) follow(turn);
    for (Id id = 0; id < lives_.size(); ++id) consider(id);
    return std::move(timeline_);
  }

 private:
  Tick next_tick() const { return static_cast<Tick>(timeline_.times.size()); }

  int64_t counted_bytes(const TensorRecord& tensor) const {
    const bool counts =
        tensor.kind == Kind::Activation && tensor.device == report_.device && !tensor.op.empty();
    return counts ? tensor.nbytes : 0;
  }

  void follow(const Turn& turn) {
    const TensorRecord& tensor = report_.tensors[turn.tensor];
    Candidate& life = lives_[turn.tensor];
    switch (turn.what) {
      case Turn::What::Made:
        return grow(counted_bytes(tensor));
      case Turn::What::Saved:
        return save(turn.tensor, tensor.saves[turn.save]);
      case Turn::What::LetGo:
        life.unshared = std::min(life.unshared, next_tick());
        return;
      case Turn::What::Unpacked:
        life.needed = std::min(life.needed, next_tick());
        return unpack(tensor, tensor.saves[turn.save]);
      case Turn::What::Freed:
        life.freed = next_tick();
        return grow(-counted_bytes(tensor));
    }
  }

  void grow(int64_t bytes) {
    int64_t& peak = timeline_.peaks.empty() ? timeline_.peak_before : timeline_.peaks.back();
    in_use_ += bytes;
    peak = std::max(peak, in_use_);
  }

  Tick tick(const TensorRecord& tensor, int64_t time) {
    if (tensor.device == report_.device) now_ = std::max(now_, time);
    timeline_.times.push_back(now_);
    timeline_.peaks.push_back(in_use_);
    return next_tick() - 1;
  }

  void save(Id id, const SaveRecord& save) {
    if (save.order == kNone) return;
    const TensorRecord& tensor = report_.tensors[id];
    lives_[id].saved = std::min(lives_[id].saved, next_tick());
    timeline_.saves.push_back({.saved = tick(tensor, save.time),
                               .begins_forward = std::exchange(has_unpacked_, false),
                               .bytes = tensor.nbytes});
    timeline_.saved_tensors.push_back(id);
  }

  void unpack(const TensorRecord& tensor, const SaveRecord& save) {
    if (save.order == kNone) return;
    timeline_.saves[save.order].unpacked = tick(tensor, *save.reused);
    has_unpacked_ = true;
  }

  void consider(Id id) {
    const TensorRecord& tensor = report_.tensors[id];
    Candidate life = lives_[id];
    life.tensor = id;
    life.bytes = counted_bytes(tensor);
    life.freed = std::min(life.freed, next_tick());
    life.needed = std::min(life.needed, life.freed);
    const bool is_plain =
        std::ranges::all_of(tensor.saves, [](const auto& save) { return save.order != kNone; });
    if (life.bytes > 0 && is_plain && life.saved <= life.unshared && life.unshared < life.needed) {
      timeline_.candidates.push_back(life);
    }
  }

  const Report& report_;
  Timeline timeline_;
  std::vector<Candidate> lives_;  // for each tensor
  int64_t in_use_ = 0;
  int64_t now_ = 0;
  bool has_unpacked_ = true;
};

}  // namespace

Timeline timeline_of(const Report& report) { return Reader(report).read(); }

}  // namespace finegrad::track
