// Turns a formula into ops on one tile. An operand is used where it lies if the op can take it so:
// any op if it is one line or one element, and arithmetic if each of its rows is. Otherwise it is
// loaded into scratch, which is reused as early as it can be.
#include "finegrad/plan/lowering.h"

namespace finegrad::plan {
namespace {

using Code = TileOp::Code;
using kernels::Ending;

// How the elements of a tile lie.
enum class Shape : uint8_t { Line, Point, Rows, RowPoints, Scattered };

struct Tile {
  uint16_t slot = 0;
  Shape shape = Shape::Line;

  bool repeats() const { return shape == Shape::Point || shape == Shape::RowPoints; }
  bool by_rows() const { return shape == Shape::Rows || shape == Shape::RowPoints; }
};

// A name, or an op on two.
struct Arithmetic {
  Op op;
  DType dtype;
  Id x, y = kNoId;
};

std::optional<Arithmetic> as_arithmetic(const Formula::Term& term) {
  if (term.kind != Kind::Map || term.op == Op::Copy || term.to != term.from) return {};
  const bool squares = term.op == Op::Square;
  const Op op = squares ? Op::Mul : term.op;
  if (kernels::row_kernel(op, term.to, 0, Ending::Store) == nullptr) return {};
  return Arithmetic{op, term.to, term.arguments[0], term.arguments[squares ? 0 : 1]};
}

bool has_stride(const Axis& axis, int64_t stride) {
  return axis.count == 1 || (axis.table == nullptr && axis.stride == stride);
}

// Whether any two rows are the same or have nothing in common.
bool rows_align(const Stream& stream) {
  const int64_t length = stream.columns.count;
  const auto straddle = [&](int64_t a, int64_t b) { return a != b && std::abs(b - a) < length; };
  if (stream.rows.table == nullptr) return !straddle(0, stream.rows.stride);
  std::vector<int64_t> starts(stream.rows.table, stream.rows.table + stream.rows.count);
  std::ranges::sort(starts);
  return std::ranges::adjacent_find(starts, straddle) == starts.end();
}

class TileCompiler {
 public:
  TileCompiler(Lowering& lowering, const Batch& batch, bool in_order, Loop& loop)
      : lowering_(lowering),
        task_(lowering.task(batch)),
        formula_(lowering.graph.formulas[task_.detail]),
        write_(lowering.write(batch)),
        in_order_(in_order),
        loop_(loop),
        uses_(lowering.uses(task_.detail)),
        tiles_(uses_.size()),
        written_(task_.outputs) {}

  void run() {
    const std::optional<Ending> ending = first_output_ending();
    const Id last = ending ? fused_into_first_output(*ending) : kNoId;
    for (Id name = formula_.inputs; name < uses_.size(); ++name) {
      if (name == last) continue;
      if (name + 1 != last && compute_with_next(name)) {
        ++name;
      } else {
        compute(name);
      }
    }
    // The first output may be a cell that an input also reads, so it is written last.
    for (uint16_t output = task_.outputs; output-- > 0;) {
      if (written_[output]) continue;
      if (output != 0 || !ending) {
        store(output);
        continue;
      }
      const Arithmetic copy{Op::Copy, loop_.streams[0].dtype, formula_.results[0]};
      finish(by_rows(last == kNoId ? copy : *as_arithmetic(term(last)), *ending), 0, 0);
    }
  }

 private:
  const Formula::Term& term(Id name) const { return formula_.terms[name - formula_.inputs]; }
  bool is_shifted(size_t stream) const { return loop_.streams[stream].shift != kNoId; }

  Shape shape_of(size_t index) const {
    const Stream& stream = loop_.streams[index];
    const bool contiguous = has_stride(stream.columns, 1);
    if (is_shifted(index) || (!contiguous && !has_stride(stream.columns, 0)))
      return Shape::Scattered;
    const bool even =
        loop_.tile_rows == 1 || has_stride(stream.rows, contiguous ? stream.columns.count : 0);
    if (contiguous) return even ? Shape::Line : Shape::Rows;
    return even ? Shape::Point : Shape::RowPoints;
  }

  // How arithmetic by rows can write the first output, if it can.
  std::optional<Ending> first_output_ending() const {
    if (task_.outputs == 0 || !is_floating(loop_.streams[0].dtype)) return {};
    const Stream& stream = loop_.streams[0];
    const Tile out{0, shape_of(0)};
    if (out.shape == Shape::Scattered) return {};
    if (write_ == Write::Sum) {
      if (out.repeats()) return Ending::RowTotals;
      return loop_.tile_rows > 1 && has_stride(stream.rows, 0) ? Ending::ColumnTotals : Ending::Add;
    }
    if (out.repeats() || (in_order_ && out.by_rows() && !rows_align(stream))) return {};
    if (write_ == Write::Add) return Ending::Add;
    return write_ == Write::Store && out.by_rows() ? std::optional(Ending::Store) : std::nullopt;
  }

  // The term that the op which writes the first output works out itself, or kNoId.
  Id fused_into_first_output(Ending ending) const {
    const Id name = formula_.results[0];
    if (name < formula_.inputs || uses_[name] != 1) return kNoId;
    const std::optional<Arithmetic> value = as_arithmetic(term(name));
    return value && kernels::row_kernel(value->op, value->dtype, 0, ending) != nullptr ? name
                                                                                       : kNoId;
  }

  uint16_t scratch() {
    if (free_.empty()) return static_cast<uint16_t>(loop_.streams.size() + loop_.scratch_slots++);
    const uint16_t slot = free_.back();
    free_.pop_back();
    return slot;
  }
  void release(uint16_t slot) {
    if (slot >= loop_.streams.size()) free_.push_back(slot);
  }
  void used(Id name) {
    if (name != kNoId && --uses_[name] == 0) release(tiles_[name]->slot);
  }

  // A load or store of a stream. The offsets of a shifted one are in a slot to be released.
  TileOp access(Code code, uint16_t stream) {
    TileOp op{.code = code, .dtype = loop_.streams[stream].dtype};
    if (!is_shifted(stream)) return op;
    const auto shift = static_cast<uint16_t>(loop_.streams[stream].shift);
    op.shifted = true;
    op.scale = loop_.streams[stream].shift_scale;
    op.shift_by_row = has_stride(loop_.streams[shift].columns, 0);
    op.y = op.shift_by_row || shape_of(shift) == Shape::Line ? shift : load(shift).slot;
    return op;
  }

  Tile load(uint16_t stream) {
    TileOp op = access(Code::Load, stream);
    op.x = stream;
    op.out = scratch();
    if (op.shifted) release(op.y);
    loop_.ops.push_back(op);
    return {op.out};
  }

  // In any shape but Scattered.
  Tile& fetch(Id name) {
    std::optional<Tile>& tile = tiles_[name];
    if (tile) return *tile;
    const auto stream = static_cast<uint16_t>(task_.outputs + name);
    const Shape shape = shape_of(stream);
    return tile.emplace(shape == Shape::Scattered ? load(stream) : Tile{stream, shape});
  }
  Tile& line_or_point(Id name) {
    Tile& tile = fetch(name);
    return tile.by_rows() ? tile = load(tile.slot) : tile;
  }
  Tile& line(Id name) {
    Tile& tile = fetch(name);
    return tile.shape != Shape::Line ? tile = load(tile.slot) : tile;
  }

  void apply(Op op, DType to, DType from, uint16_t out, std::span<const Tile> arguments) {
    TileOp applied{
        .code = Code::Apply, .dtype = to, .out = out, .kernel = kernels::map_kernel(op, to, from)};
    uint16_t* slots[] = {&applied.x, &applied.y, &applied.z};
    for (size_t i = 0; i < arguments.size(); ++i) {
      *slots[i] = arguments[i].slot;
      if (arguments[i].repeats()) applied.uniform |= 1U << i;
    }
    loop_.ops.push_back(applied);
  }

  // An op that still lacks `out` and `z`.
  TileOp by_rows(Arithmetic value, Ending ending) {
    const bool binary = value.y != kNoId;
    if (binary && fetch(value.x).repeats() && fetch(value.y).repeats()) line(value.x);
    if ((value.op == Op::Add || value.op == Op::Mul) && fetch(value.x).repeats())
      std::swap(value.x, value.y);
    const Tile x = fetch(value.x);
    const Tile y = binary ? fetch(value.y) : Tile{x.slot};
    const unsigned repeated = (x.repeats() ? 1 : 0) | (y.repeats() ? 2 : 0);
    return {.code = Code::ByRows,
            .dtype = value.dtype,
            .x = x.slot,
            .y = y.slot,
            .row_kernel = kernels::row_kernel(value.op, value.dtype, repeated, ending)};
  }

  void finish(TileOp op, uint16_t out, uint16_t z) {
    op.out = out;
    op.z = z;
    std::vector<int64_t> starts(loop_.tile_rows);
    size_t role = 0;
    for (const uint16_t slot : {op.out, op.x, op.y, op.z}) {
      const Axis rows = slot < loop_.streams.size() ? loop_.streams[slot].rows
                                                    : Axis{0, loop_.tile_columns, nullptr};
      const bool tabled = rows.table != nullptr && loop_.tile_rows > 1;
      for (int64_t r = 0; r < loop_.tile_rows; ++r) starts[r] = r * rows.stride;
      if (tabled) op.tabled |= 1U << role;
      op.rows[role++] = tabled ? rows.table : lowering_.table(starts);
    }
    loop_.ops.push_back(op);
  }

  // The output that a term can be worked out in, and read back from, if there is one.
  std::optional<Tile> home_of(Id name, bool arithmetic) const {
    const auto output =
        static_cast<uint16_t>(std::ranges::find(formula_.results, name) - formula_.results.begin());
    if (output == task_.outputs || (output == 0 && write_ != Write::Store)) return {};
    const Shape shape = shape_of(output);
    if (shape == Shape::Line || (shape == Shape::Rows && arithmetic && output != 0))
      return Tile{output, shape};
    return {};
  }

  uint16_t place_result(Id name, bool arithmetic = false) {
    const std::optional<Tile> home = home_of(name, arithmetic);
    if (home) written_[home->slot] = true;
    return tiles_[name].emplace(home ? *home : Tile{scratch()}).slot;
  }

  void used_arguments(Id name) {
    for (const Id argument : term(name).arguments) used(argument);
  }

  // Works out a term and the addition after it as one op, if nothing else reads the term.
  bool compute_with_next(Id name) {
    const std::optional<Arithmetic> value = as_arithmetic(term(name));
    if (!value || uses_[name] != 1 || name + 1 == uses_.size()) return false;
    const std::optional<Arithmetic> sum = as_arithmetic(term(name + 1));
    if (!sum || sum->op != Op::Add || (sum->x != name && sum->y != name)) return false;
    const Id other = sum->x == name ? sum->y : sum->x;
    if (fetch(other).repeats()) return false;
    const TileOp op = by_rows(*value, Ending::Add);
    const uint16_t z = fetch(other).slot;
    used_arguments(name);
    used(other);
    finish(op, place_result(name + 1, true), z);
    return true;
  }

  bool needs_rows(Id name, const Arithmetic& value) {
    const std::optional<Tile> home = home_of(name, true);
    return fetch(value.x).by_rows() || fetch(value.y).by_rows() || (home && home->by_rows());
  }

  void compute(Id name) {
    const Formula::Term& of = term(name);
    if (of.kind == Kind::Index) return resolve_index(name);
    if (of.kind == Kind::Check) {
      const uint16_t x = line(of.arguments[0]).slot;
      const uint16_t y = line(of.arguments[1]).slot;
      return loop_.ops.push_back({.code = Code::Check, .dtype = of.from, .x = x, .y = y});
    }
    if (const std::optional<Arithmetic> value = as_arithmetic(of);
        value && needs_rows(name, *value)) {
      const TileOp op = by_rows(*value, Ending::Store);
      used_arguments(name);
      return finish(op, place_result(name, true), op.x);
    }
    std::vector<Tile> arguments;
    for (const Id argument : of.arguments) {
      if (argument != kNoId) arguments.push_back(line_or_point(argument));
    }
    // A result may take an operand's place only if their elements are the same size.
    const bool in_place = of.to == of.from && of.op != Op::Where;
    if (in_place) used_arguments(name);
    apply(of.op, of.to, of.from, place_result(name), arguments);
    if (!in_place) used_arguments(name);
  }

  void resolve_index(Id name) {
    const Formula::Term& of = term(name);
    const Tile given = line(of.arguments[0]);
    const uint16_t out = place_result(name);
    if (of.from != DType::Int64) apply(Op::Copy, DType::Int64, of.from, out, {&given, 1});
    loop_.ops.push_back({.code = Code::Index,
                         .dtype = DType::Int64,
                         .out = out,
                         .x = of.from != DType::Int64 ? out : given.slot,
                         .bound = lowering_.graph.bounds[of.bound]});
    used_arguments(name);
  }

  void store(uint16_t output) {
    const Id name = formula_.results[output];
    const DType dtype = loop_.streams[output].dtype;
    const Write write = output == 0 ? write_ : Write::Store;
    if (shape_of(output) == Shape::Line) {
      if (write == Write::Store && is_floating(dtype) && fetch(name).by_rows())
        return finish(by_rows({Op::Copy, dtype, name}, Ending::Store), output, output);
      const Tile arguments[] = {{output}, line_or_point(name)};
      if (write == Write::Store) return apply(Op::Copy, dtype, dtype, output, {arguments + 1, 1});
      return apply(combining_op(write), dtype, dtype, output, arguments);
    }
    const uint16_t values = line(name).slot;
    TileOp op = access(Code::Store, output);
    op.out = output;
    op.x = values;
    op.write = write;
    loop_.ops.push_back(op);
  }

  Lowering& lowering_;
  const Task& task_;
  const Formula& formula_;
  Write write_;
  bool in_order_;
  Loop& loop_;
  std::vector<Id> uses_;  // that are still to come, for each name
  std::vector<std::optional<Tile>> tiles_;
  std::vector<bool> written_;  // for each output
  std::vector<uint16_t> free_;
};

}  // namespace

void lower_formula(Lowering& lowering, const Batch& batch, bool in_order, Loop& loop) {
  TileCompiler(lowering, batch, in_order, loop).run();
}

}  // namespace finegrad::plan
