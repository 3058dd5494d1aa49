// From a trace to a program.
#pragma once

#include <memory>

#include "finegrad/plan/passes.h"
#include "finegrad/plan/program.h"

namespace finegrad::plan {

// What a program is given, and which of the trace's buffers it must leave behind.
struct Request {
  struct Input {
    Location location;
    bool whole_base = true;  // nothing else lives in its base
  };

  std::vector<Input> inputs;  // for the trace's inputs, which the program never writes
  Id first_output = kFirstInput;
  std::vector<Id> outputs;  // each goes to a base of its own, from `first_output` on
  std::vector<Id> kept;     // each stays in the arena
  bool is_reverse_sweep = false;
};

// What a program was compiled from.
struct Source {
  Trace trace;
  Request request;
};

// Takes time linear in the trace.
std::shared_ptr<const Program> compile(Trace trace, Request request, const Passes& passes);

}  // namespace finegrad::plan
