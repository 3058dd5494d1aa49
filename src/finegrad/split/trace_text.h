// A trace as lines of tensor operations, for people to read.
#pragma once

#include <string>

#include "finegrad/trace/trace.h"

namespace finegrad {

class TraceText {
 public:
  // The tensor that a buffer is shown as. It gets a name when it first appears, if it has none.
  struct Variable {
    std::string name;
    Layout layout;
    int64_t offset = 0;
  };

  // Temporaries are named `prefix` and a number.
  TraceText(Trace trace, char prefix);

  void define(Id buffer, Variable variable) { buffers_[buffer].variable = std::move(variable); }
  const Variable& variable(Id buffer);
  // The elements that a buffer starts with, if it is a constant that stays one.
  std::span<const std::byte> constant(Id buffer) const;
  const Trace& trace() const { return trace_; }

  // The instructions from `begin` to `end`, indented. Of a long list, each place in the code is
  // shown once, with the number of times that it ran.
  std::string lines(size_t begin, size_t end);
  std::string operand(const Access& access);

 private:
  struct Buffer {
    Variable variable;
    int64_t writes = 0;
    bool is_written = false;  // by a line so far
    Id model = kNoId;         // has its name, being the same in the turn of a loop that is shown
  };

  bool takes_name_of_source(const Instruction& instruction);
  std::string expression(const Instruction& instruction);
  std::string map_expression(const Instruction& instruction);
  std::string statement(const Instruction& instruction, int64_t count);

  Trace trace_;
  std::vector<Buffer> buffers_;
  char prefix_;
  int64_t temporaries_ = 0;
};

}  // namespace finegrad
