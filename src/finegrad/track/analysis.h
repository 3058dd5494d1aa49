// The stages of `analyse`. Each fills its part of a report from the journal.
#pragma once

#include "finegrad/track/log.h"
#include "finegrad/track/report.h"

namespace finegrad::track {

// Where each op of the journal belongs in the model and in the user's code.
class Origins {
 public:
  explicit Origins(const Journal& journal);

  // The op that made `node`, or kNone.
  Id maker(uint64_t node) const;
  std::string_view module(Id op) const { return modules_[origin(op)]; }
  Id line(Id op) const { return journal_.ops[origin(op)].line; }

 private:
  Id origin(Id op) const;
  void infer_modules();

  const Journal& journal_;
  std::unordered_map<uint64_t, Id> makers_;
  std::vector<std::string_view> modules_;
};

// Fills `ops`, `tensors` and `step_ends`.
void follow_lives(const Journal& journal, const Origins& origins, Report& report);
// These need the stage above.
void measure_memory(const Journal& journal, Report& report);
void time_modules(const Journal& journal, const Origins& origins, Report& report);
void find_slow_lines(const Journal& journal, const Origins& origins, Report& report);

}  // namespace finegrad::track
