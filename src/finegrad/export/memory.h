// Which block holds each value of a graph.
//
// The results of one step are a block. A write to all of a cell gives it a new home, as any result
// gets one. A write to a part first opens it: it moves, with the other cells of that step, to a
// block that may be changed in place.
#pragma once

#include "finegrad/export/blocks.h"
#include "finegrad/plan/graph.h"

namespace finegrad::exporting {

// How the lanes of a step, and the elements of a lane if they are in one row, are nested.
struct Frame {
  Shape lanes;
  Shape row = {};
};

// One operand's place in each lane.
using Places = std::vector<plan::Place>;

class Memory {
 public:
  // Where a step writes.
  struct Target {
    Frame frame;
    Places places;
    std::vector<Id> values;
    Walk walk;  // through `values`, laid end to end
    std::optional<Term> shift;
  };

  // The offset of an input's location is its address with all bits flipped, unlike a constant's.
  Memory(Blocks& blocks, const plan::Graph& graph, const plan::Schedule& steps);

  void begin_step(Id step) {
    step_ = step;
    first_statement_ = out_.size();
  }

  int64_t address(const plan::Place& place) const;
  Shape addresses(const Places& places) const;
  // In their values laid end to end, which are added to `values`.
  Shape positions(const Places& places, std::vector<Id>& values) const;

  // The result stays as it is, whatever is written later.
  Term read(const Frame& frame, const Places& places, const std::optional<Term>& shift = {});
  Target target(const Frame& frame, const Places& places, std::optional<Term> shift = {}) const;
  void write(Write write, Target target, Term values);

 private:
  // Takes a constant shift into the walk.
  Walk walk(const Frame& frame, Shape starts, const plan::Place& place, int64_t pitch,
            const std::optional<Term>& shift) const;
  Walk walk_at_home(const Target& target) const;
  int64_t pitch(Id value) const;
  int64_t total_size(const std::vector<Id>& values) const;
  bool share_a_tensor(const std::vector<Id>& values) const;
  // The values laid end to end.
  Term contents(const std::vector<Id>& values);
  // A copy, if it is a view of a block that will change.
  Term steady(Term term);
  void define(const std::vector<Id>& values, Walk walk, Term term);
  void open(const std::vector<Id>& values);
  void settle(Id value, int64_t address);

  Blocks& blocks_;
  Writer& out_;
  const plan::Graph& graph_;
  Id step_ = 0;
  Id first_statement_ = 0;  // of this step
  Shape homes_;
  std::vector<Id> last_writes_;           // the step, for each value
  std::unordered_map<Id, int64_t> open_;  // blocks, by the owner of their tensor
};

}  // namespace finegrad::exporting
