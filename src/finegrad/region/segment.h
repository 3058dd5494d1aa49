// A stretch of a path, planned for blocks of calls.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "finegrad/plan/passes.h"
#include "finegrad/plan/program.h"
#include "finegrad/region/path.h"

namespace finegrad::region {

// A byte for each input of a path: whether all calls have the same one.
using Shared = std::string;

class Segment {
 public:
  // The instructions from `begin` up to `end`. Unless the path ends there, `end` is a check, and
  // the value that it would compare is computed instead.
  struct Stretch {
    std::shared_ptr<const Path> path;
    Id begin, end;
    std::vector<Id> results;  // the buffers that it leaves behind

    bool operator==(const Stretch& other) const = default;
  };

  Segment(Stretch stretch, const Passes& passes);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  const Stretch& stretch() const { return stretch_; }
  // The inputs and earlier results that it reads or updates.
  const std::vector<Id>& operands() const { return operands_; }

  // The lanes of the next block, when `remaining` calls are left. Spare lanes repeat a real call.
  int64_t block_size(int64_t remaining) const;

  // Its inputs are the operands, lane after lane, or once if that input of the path is `shared`. It
  // keeps each lane's results and then its value to compare. Planned at first use, on any thread.
  const plan::Program& program(int64_t lanes, const Shared& shared) const;

 private:
  struct Block {
    int64_t lanes;
    Shared shared;
    std::shared_ptr<const plan::Program> program;
    const Block* earlier;
  };

  // In the chain from `block` on.
  static const plan::Program* find(const Block* block, int64_t lanes, const Shared& shared);
  Stretch stretch_;
  Passes passes_;
  std::vector<Id> buffers_;  // all that it names
  std::vector<Id> operands_;
  int64_t largest_block_ = 1;

  // Owns the chain, which only grows. It has no lock, which a forked child could inherit held.
  mutable std::atomic<const Block*> latest_ = nullptr;
};

}  // namespace finegrad::region
