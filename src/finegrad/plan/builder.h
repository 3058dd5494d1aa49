// Adds values, patterns and tasks to a graph, keeping each pattern and constant once.
#pragma once

#include "finegrad/plan/graph.h"

namespace finegrad::plan {

// Constants, inputs and outputs of up to this many elements live in the arena.
inline constexpr int64_t kSmall = 256;

class Builder {
 public:
  Graph graph;
  uint32_t site = 0;  // of the tasks being added
  uint32_t place = 0;

  Id value(DType dtype, int64_t size);
  Id constant(DType dtype, std::span<const std::byte> bytes);
  Id zero(DType dtype);

  Id pattern(const Layout& layout);
  // Positions that are `indices` of a value, by strides if they can be. Returns a place of no
  // value.
  Place pattern_through(const Dims& sizes, std::span<const int64_t> indices);
  Id dense_pattern(const Dims& sizes) { return pattern(Layout::contiguous(sizes)); }
  // Without the dimensions of size 1, which would keep like tasks apart.
  const Layout& squeezed(const Layout& layout);

  void add(Task task, std::span<const Operand> outputs, std::span<const Operand> inputs);
  void copy(const Operand& to, const Operand& from, Write write = Write::Store) {
    add({.write = write}, {&to, 1}, {&from, 1});
  }
  // A contiguous copy in a new value.
  Place gather(const Operand& from);

 private:
  IdTable pattern_ids_, constant_ids_, squeezed_ids_;
  std::vector<Layout> unsqueezed_;
  std::deque<Layout> squeezed_;
  std::vector<int32_t> table_;
};

}  // namespace finegrad::plan
