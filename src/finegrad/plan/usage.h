// Which values each step of a program reads and writes, for a tracker to report.
#pragma once

#include "finegrad/plan/compile.h"
#include "finegrad/plan/graph.h"

namespace finegrad::plan {

struct Usage {
  // What all lanes of one batch make in one place: the tensor of a replay.
  struct Block {
    Dims shape;
    DType dtype;
    bool kept = false;
    Id output = kNoId;  // among the program's outputs, or else it is in the arena
    Id last_step = 0;
    int64_t size = 0;
  };
  struct Use {
    enum class How : uint8_t { Read, Write, ReadInput };
    How how;
    Id what;            // a block, or a place among the program's inputs
    int64_t bytes = 0;  // where in that input the value starts
  };

  std::vector<Block> blocks;
  std::vector<Use> uses;
  std::vector<Id> ends;                      // of each step's uses
  std::vector<std::pair<int64_t, Id>> kept;  // blocks by where their kept values start, in order

  std::span<const Use> of(size_t step) const {
    return std::span(uses).first(ends[step]).subspan(step == 0 ? 0 : ends[step - 1]);
  }
};

// Works out a usage from the batches, as they are lowered.
class UsageBuilder {
 public:
  UsageBuilder(const Graph& graph, const Request& request);
  void add(const Batch& batch, Id step);
  Usage finish();

 private:
  struct Home {
    Id block = kNoId;
    Id input = kNoId;
    Id output = kNoId;
    Id read_at = kNoId;  // the last step that read it from an input
  };

  void read(Id value, Id step);
  void use(Id block, Usage::Use::How how, Id step);
  void make_blocks(const Batch& batch, Id slot);

  const Graph& graph_;
  std::vector<Home> homes_;                 // by value
  std::vector<std::array<Id, 2>> used_at_;  // by block, the last step to read it and to write it
  Usage usage_;
};

}  // namespace finegrad::plan
