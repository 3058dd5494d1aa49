// The source for finegrad's own tensors: an observer that feeds a log.
//
// Each instruction is logged as it ends, under the name and the node of the outermost op around it,
// and the analysis joins those again. A storage's death is seen through a lender that lends
// nothing.
#pragma once

#include <map>

#include "finegrad/tape/node.h"
#include "finegrad/tensor/observer.h"
#include "finegrad/track/log.h"

namespace finegrad::plan {
struct Usage;
}

namespace finegrad::track {

class Source : public Observer {
 public:
  explicit Source(std::shared_ptr<Log> log);
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  // The log's tensor for the storage of `view`, which is taken for an input if it is new.
  Id id_of(const View& view);
  // Logs what the newest nodes have saved, and lets go of them.
  void settle() noexcept;

  void begin(std::string_view op) final;
  void begin(Pass pass) final;
  void begin(Node& node, Storage* incoming) final;
  void end() noexcept final;
  void touch(const View& view, Touch how) final;
  void made(Node& node) final;
  void ran(const ObservedRun& run) final;

 protected:
  // What a host may know better. The module of the op that is beginning.
  virtual Text running_module() { return kInferred; }
  // The module of the ops that were traced at a place in the user's code.
  virtual Text module_at(uint32_t /*place*/) { return kInferred; }
  // The tensor that lends a storage, or kNone.
  virtual Id lender_of(const Storage& /*storage*/) { return kNone; }

  const std::shared_ptr<Log> log_;

 private:
  class Watch;
  class Replay;
  // What a replay has left in its arena for backward.
  struct Kept {
    std::shared_ptr<const plan::Usage> usage;
    std::vector<Id> tensors;  // by block; kNone for those that are not kept
  };
  // An outermost op, or a pass.
  struct Frame {
    OpEvent op;
    bool is_pass = false;
    int depth = 1;                        // of the scopes that are open in it
    std::multimap<Id, Id> packed = {};    // a node's saves by their tensors, until those are read
    std::vector<Ref<Storage>> held = {};  // what it saved, so that its writes come before the frees
  };
  // An op that may have made nodes, from the node numbered `first_node` on.
  struct Maker {
    uint64_t first_node;
    uint64_t node;
    Text name;
  };

  struct Saves {
    std::multimap<Id, Id> ids = {};  // by their tensors
    bool is_replay = false;
  };
  // A step of a replay, which is a loop, a product, a call or scalar code.
  struct Step {
    size_t kind;
    uint64_t node;
    Text name;
  };

  Id find(const Storage& storage);
  Id add(Storage& storage, std::vector<int64_t> shape, bool is_result);
  Watch* watch_of(const Storage& storage) const;
  // The tensors that a storage stands for: those kept in it if it is an arena, or else itself.
  std::vector<Id> contents_of(const View& view);
  Phase phase() const { return frames_.empty() ? Phase::Forward : frames_.back().op.phase; }
  OpEvent new_op(std::string_view name, Text module);
  void add_maker(const OpEvent& op);
  // Null for a node that is older than the log.
  const Maker* maker_of(const Node& node) const;
  Text backward_name(Text forward);
  // Gives a flat buffer the shape of the first view that covers it.
  void refine_shape(const View& view);
  void note_saves(Node& node);
  void flush();
  void emit(OpEvent op);

  std::vector<Frame> frames_;
  std::vector<Id> reads_, writes_;
  int64_t start_ = 0;
  std::vector<View> offered_;
  std::vector<Maker> makers_;
  std::vector<Ref<Node>> unsettled_;
  std::unordered_map<uint64_t, Saves> saves_;  // by the order of their node
  // For what a replay touched: the last step of each kind to do so, which counts as its saver.
  std::unordered_map<Id, std::vector<Step>> steps_;
  bool follows_replay_ = false;
  uint64_t next_node_ = uint64_t{1} << 62;  // apart from any numbers of a host's
};

// Stands in a storage's place for a lender, to hear of its death.
class Source::Watch final : public Lender {
 public:
  Watch(const std::shared_ptr<Log>& log, Source& source, Id id)
      : id(id), log_(log), source_(&source) {}
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() override;

  bool belongs_to(const std::shared_ptr<Log>& log) const {
    return !log_.owner_before(log) && !log.owner_before(log_);
  }

  const Id id;
  bool lacks_shape = false;  // it was made as a flat buffer
  std::unique_ptr<Kept> kept;

 private:
  std::weak_ptr<Log> log_;
  Source* source_;  // alive if it is this thread's observer
};

}  // namespace finegrad::track
