// What the planner's passes work on: tasks over values.
//
// Reading order: `regroup` rewrites the trace; `rename` turns it into this graph; `prune`,
// `stage_inputs` and `fuse` reshape the graph; `schedule` batches tasks into steps, under the order
// that `dependences` finds; `drop_fills` and `lay_out` settle memory; `peel` evens out batches;
// `lower` writes the program. `compile` runs them all.
//
// Most values are written once, by one task. A cell is a value that several tasks write in place:
// a sum, the target of run-time indices, or an array put together from pieces.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "finegrad/plan/program.h"
#include "finegrad/trace/id_table.h"

namespace finegrad::plan {

template <class T>
uint64_t hash_elements(std::span<const T> elements) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(elements.data()), elements.size_bytes()});
}

// Elements in a row that SIMD handles well by itself.
inline constexpr int64_t kLongRow = 16;

// The elements of a value that an operand visits: by strides, or by a table in row-major order.
struct Pattern {
  Layout layout;
  std::vector<int32_t> table;
  int64_t extent;  // just past the furthest element

  int64_t numel() const { return layout->numel; }
  // Whether it is one element, however often.
  bool is_point() const { return extent <= 1; }
  // The elements that it visits in its innermost run of neighbours, or of one element.
  int64_t row_length() const {
    if (!table.empty()) return 1;
    if (layout->dense || is_point()) return layout->numel;
    return layout->strides.back() <= 1 ? layout->sizes.back() : 1;
  }

  template <class F>
  void for_each(F&& f) const {
    if (table.empty()) return for_each_offset(layout->sizes, layout->strides, 0, f);
    for (const int32_t index : table) f(index);
  }
};

struct Value {
  DType dtype;
  bool placed : 1 = false;  // its location is given, not chosen by `lay_out`
  bool cell : 1 = false;
  bool kept : 1 = false;  // read after the last step
  bool zero : 1 = false;  // the constant 0
  uint32_t site = 0;      // where it was made
  int64_t size = 0;
  Location location = {};
};

struct Place {
  Id value = kNoId;
  Id pattern = kNoId;
  int64_t offset = 0;

  bool operator==(const Place& other) const = default;
};

// With a shift, each element of `data` moves on by the int64 at the same position of `shift`.
struct Operand {
  Place data;
  Place shift = {};

  bool shifted() const { return shift.value != kNoId; }
  bool operator==(const Operand& other) const = default;
};

// As an instruction, with `first` into `Graph::operands`. After `fuse`, all elementwise tasks are
// of Kind::Map and their `detail` is a formula; `write` is for the first output, and others are
// stored.
using Task = Instruction;

struct Graph {
  std::vector<Value> values;
  std::vector<Task> tasks;
  std::vector<Operand> operands;
  std::vector<Pattern> patterns;
  std::vector<Formula> formulas;
  std::vector<Bound> bounds;
  std::vector<std::shared_ptr<const Routine>> routines;
  std::vector<Place> outputs;  // where each requested buffer starts
  std::vector<Place> kept;
  std::vector<std::pair<Id, Id>> copied_inputs;  // (value, base)
  std::vector<std::byte> arena_constants;
  std::vector<std::byte> constants;

  std::span<const Operand> all(const Task& task) const {
    return {operands.data() + task.first, size_t{task.outputs} + task.inputs};
  }
  std::span<const Operand> outputs_of(const Task& task) const {
    return all(task).first(task.outputs);
  }
  std::span<const Operand> inputs_of(const Task& task) const { return all(task).last(task.inputs); }
  const Pattern& pattern(const Place& place) const { return patterns[place.pattern]; }

  // In elements from its base, once values have locations.
  int64_t start_of(const Place& place) const {
    const Location& location = values[place.value].location;
    return location.offset + place.offset * location.pitch;
  }

  // Calls `f(place)` for everything that a task reads.
  template <class F>
  void for_each_read(const Task& task, F&& f) const {
    for (const Operand& input : inputs_of(task)) f(input.data);
    for (const Operand& operand : all(task)) {
      if (operand.shifted()) f(operand.shift);
    }
  }
};

// Tasks of one signature that run together, each as a lane.
struct Batch {
  std::vector<Id> lanes;
  bool ordered = false;     // lanes may write the same elements, and must do so in turn
  bool overwrites = false;  // stores its sum, in place of a fill with zeros that was dropped
};

using Schedule = std::vector<Batch>;

}  // namespace finegrad::plan
