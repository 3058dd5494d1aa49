// Turns a formula into ops on one tile. An operand whose tile is a row in memory, or one element,
// is used where it lies; any other is loaded into scratch, which is reused as early as it can be.
#include "finegrad/plan/lowering.h"

namespace finegrad::plan {
namespace {

using Code = TileOp::Code;

// Shorter rows are better gathered into one long one.
constexpr int64_t kShortestRow = 16;

class TileCompiler {
 public:
  TileCompiler(const Graph& graph, const Task& task, Write write, std::span<const int64_t> pitches,
               LoopStep& step)
      : graph_(graph),
        task_(task),
        formula_(graph.formulas[task.detail]),
        write_(write),
        pitches_(pitches),
        step_(step),
        names_(formula_.inputs + formula_.terms.size()) {}

  void run() {
    for (const Formula::Term& term : formula_.terms) {
      for (const Id argument : term.arguments) {
        if (argument != kNoId) ++names_[argument].uses;
      }
    }
    for (const Id result : formula_.results) ++names_[result].uses;
    const std::optional<TileOp> last = as_multiply_add();
    for (size_t i = 0; i < formula_.terms.size(); ++i) {
      const Id name = formula_.inputs + static_cast<Id>(i);
      if (!last || name != formula_.results[0]) compute(name, formula_.terms[i]);
    }
    // The first output may be a cell that an input also reads, so it is written last.
    for (size_t output = formula_.results.size(); output-- > 0;) {
      if (output == 0 && last) {
        step_.ops.push_back(*last);
      } else if (!written_directly(static_cast<Id>(output))) {
        store(static_cast<uint16_t>(output));
      }
    }
  }

 private:
  struct Tile {
    uint16_t slot = 0;
    bool uniform = false;
    bool ready = false;
    Id uses = 0;
  };

  bool is_shifted(size_t stream) const {
    return stream < graph_.all(task_).size() && graph_.all(task_)[stream].shifted();
  }
  bool has_strides(size_t index, int64_t stride) const {
    const Stream& stream = step_.streams[index];
    const auto is = [](const Axis& axis, int64_t wanted) {
      return axis.count == 1 || (axis.table == nullptr && axis.stride == wanted);
    };
    return !is_shifted(index) && is(stream.columns, stride) &&
           (step_.tile_rows == 1 || is(stream.rows, stride * stream.columns.count));
  }
  bool is_row(size_t stream) const { return has_strides(stream, 1); }

  bool written_directly(Id output) const {
    const Id name = formula_.results[output];
    const bool first =
        std::ranges::find(formula_.results, name) == formula_.results.begin() + output;
    return first && name >= formula_.inputs && is_row(output) &&
           (output != 0 || write_ == Write::Store);
  }

  // The first output as one op, if it adds the product of two inputs and all three lie in rows.
  std::optional<TileOp> as_multiply_add() const {
    if (write_ != Write::Add && write_ != Write::Sum) return {};
    const Id name = formula_.results[0];
    if (name < formula_.inputs || names_[name].uses != 1 || step_.counts.back() < kShortestRow)
      return {};
    const Formula::Term& term = formula_.terms[name - formula_.inputs];
    if (term.kind != Kind::Map || term.op != Op::Mul || !is_floating(term.to) ||
        std::max(term.arguments[0], term.arguments[1]) >= formula_.inputs) {
      return {};
    }
    // -1 if the stream's rows are neither contiguous nor single elements.
    const auto stride = [&](size_t stream) {
      const Axis& columns = step_.streams[stream].columns;
      const bool plain = !is_shifted(stream) && columns.table == nullptr &&
                         (columns.stride == 0 || columns.stride == 1);
      return plain ? columns.stride : -1;
    };
    auto x = static_cast<uint16_t>(task_.outputs + term.arguments[0]);
    auto y = static_cast<uint16_t>(task_.outputs + term.arguments[1]);
    if (stride(x) != 1) std::swap(x, y);
    if (stride(x) != 1 || stride(y) < 0 || stride(0) < (write_ == Write::Sum ? 0 : 1)) return {};
    return TileOp{.code = Code::MultiplyAdd, .dtype = term.to, .x = x, .y = y};
  }

  uint16_t scratch() {
    if (free_.empty()) return static_cast<uint16_t>(step_.streams.size() + step_.scratch_slots++);
    const uint16_t slot = free_.back();
    free_.pop_back();
    return slot;
  }
  void release(uint16_t slot) {
    if (slot >= step_.streams.size()) free_.push_back(slot);
  }
  void used(Id name) {
    if (--names_[name].uses == 0) release(names_[name].slot);
  }

  // A load or store of a stream. The offsets of a shifted one are in a slot to be released.
  TileOp access(Code code, uint16_t stream) {
    TileOp op{.code = code, .dtype = step_.streams[stream].dtype};
    if (!is_shifted(stream)) return op;
    const std::span<const Operand> operands = graph_.all(task_);
    const auto shift = static_cast<uint16_t>(
        operands.size() + std::ranges::count_if(operands.first(stream), &Operand::shifted));
    const Axis& columns = step_.streams[shift].columns;
    op.shifted = true;
    op.scale = pitches_[stream];
    op.shift_by_row = columns.table == nullptr && columns.stride == 0;
    op.y = op.shift_by_row || is_row(shift) ? shift : load(shift);
    return op;
  }

  uint16_t load(uint16_t stream) {
    TileOp op = access(Code::Load, stream);
    op.x = stream;
    op.out = scratch();
    if (op.shifted) release(op.y);
    step_.ops.push_back(op);
    return op.out;
  }

  const Tile& fetch(Id name) {
    Tile& tile = names_[name];
    if (std::exchange(tile.ready, true)) return tile;
    const auto stream = static_cast<uint16_t>(task_.outputs + name);
    tile.uniform = !is_row(stream) && has_strides(stream, 0);
    tile.slot = tile.uniform || is_row(stream) ? stream : load(stream);
    return tile;
  }

  void apply(Op op, DType to, DType from, uint16_t out, std::span<const Tile> arguments) {
    TileOp applied{
        .code = Code::Apply, .dtype = to, .out = out, .kernel = kernels::map_kernel(op, to, from)};
    uint16_t* slots[] = {&applied.x, &applied.y, &applied.z};
    for (size_t i = 0; i < arguments.size(); ++i) {
      *slots[i] = arguments[i].slot;
      if (arguments[i].uniform) applied.uniform |= 1U << i;
    }
    step_.ops.push_back(applied);
  }

  // A full row of `to`, in a slot to be released if it is not the name's own.
  uint16_t full_row(Id name, DType to, DType from) {
    const Tile& tile = fetch(name);
    if (!tile.uniform && to == from) return tile.slot;
    const uint16_t slot = scratch();
    apply(Op::Copy, to, from, slot, {&tile, 1});
    return slot;
  }
  void release_row(Id name, uint16_t slot) {
    if (slot != names_[name].slot) release(slot);
  }

  uint16_t result_slot(Id name) {
    for (Id output = 0; output < formula_.results.size(); ++output) {
      if (formula_.results[output] == name && written_directly(output))
        return static_cast<uint16_t>(output);
    }
    return scratch();
  }

  void compute(Id name, const Formula::Term& term) {
    const auto count = static_cast<size_t>(
        std::ranges::count_if(term.arguments, [](Id id) { return id != kNoId; }));
    const Id first = term.arguments[0];
    Tile& result = names_[name];
    result.ready = true;
    if (term.kind == Kind::Check) {
      const uint16_t x = full_row(first, term.from, term.from);
      const uint16_t y = full_row(term.arguments[1], term.from, term.from);
      step_.ops.push_back({.code = Code::Check, .dtype = term.from, .x = x, .y = y});
    } else if (term.kind == Kind::Index) {
      const uint16_t x = full_row(first, DType::Int64, term.from);
      result.slot = result_slot(name);
      step_.ops.push_back({.code = Code::Index,
                           .dtype = DType::Int64,
                           .out = result.slot,
                           .x = x,
                           .bound = graph_.bounds[term.bound]});
      release_row(first, x);
      used(first);
    } else {
      Tile arguments[3];
      for (size_t i = 0; i < count; ++i) arguments[i] = fetch(term.arguments[i]);
      // A result may take an operand's place only if their elements are the same size.
      const bool in_place = term.to == term.from && term.op != Op::Where;
      if (!in_place) result.slot = result_slot(name);
      for (size_t i = 0; i < count; ++i) used(term.arguments[i]);
      if (in_place) result.slot = result_slot(name);
      apply(term.op, term.to, term.from, result.slot, {arguments, count});
    }
  }

  void store(uint16_t output) {
    const Id name = formula_.results[output];
    const DType dtype = step_.streams[output].dtype;
    const Write write = output == 0 ? write_ : Write::Store;
    if (is_row(output)) {
      const Tile arguments[] = {{.slot = output}, fetch(name)};
      if (write == Write::Store) return apply(Op::Copy, dtype, dtype, output, {arguments + 1, 1});
      return apply(combining_op(write), dtype, dtype, output, arguments);
    }
    const uint16_t values = full_row(name, dtype, dtype);
    TileOp op = access(Code::Store, output);
    op.out = output;
    op.x = values;
    op.write = write;
    step_.ops.push_back(op);
    release_row(name, values);
  }

  const Graph& graph_;
  const Task& task_;
  const Formula& formula_;
  Write write_;
  std::span<const int64_t> pitches_;
  LoopStep& step_;
  std::vector<Tile> names_;
  std::vector<uint16_t> free_;
};

}  // namespace

void lower_formula(const Graph& graph, const Task& task, Write write,
                   std::span<const int64_t> pitches, LoopStep& step) {
  TileCompiler(graph, task, write, pitches, step).run();
}

}  // namespace finegrad::plan
