// Unrolls a batch of a few elements into ops on single numbers.
#include <limits>

#include "finegrad/plan/lowering.h"

namespace finegrad::plan {
namespace {

using Action = ScalarOp::Action;
using enum ScalarOp::Role;

// A loop's fixed cost is about that of this many scalar ops, and one more for each operand.
constexpr int64_t kOpsPerLoop = 6;

struct Cell {
  uint8_t base = kArena;
  uint32_t bytes = 0;

  bool operator==(const Cell& other) const = default;
};

// An op before it is encoded.
struct Draft {
  Action action;
  Op op;
  DType to, from;
  std::array<Cell, 4> cells;  // by role

  int numbers_read() const {
    if (action == Action::Kernel) return 0;
    if (action == Action::Move || action == Action::Neg) return 1;
    return action == Action::AddProduct || action == Action::SubProduct ? 3 : 2;
  }
};

Action action_of(Op op, DType to, DType from) {
  if (to != from || to == DType::Bool) return Action::Kernel;
  if (op == Op::Copy) return Action::Move;
  if (op == Op::Where) return Action::Where;
  if (!is_floating(to)) return Action::Kernel;
  if (op == Op::Neg) return Action::Neg;
  if (op == Op::Add) return Action::Add;
  if (op == Op::Sub) return Action::Sub;
  if (op == Op::Mul) return Action::Mul;
  return op == Op::Div ? Action::Div : Action::Kernel;
}

Draft draft(Op op, DType to, DType from, Cell out, Cell x, Cell y = {}, Cell z = {}) {
  if (op == Op::Square && is_floating(to)) return draft(Op::Mul, to, from, out, x, x);
  const Action action = action_of(op, to, from);
  if (action == Action::Where) return {action, op, to, from, {out, y, z, x}};
  return {action, op, to, from, {out, x, y, z}};
}

// Makes `sum` work out `product` itself, if it adds or subtracts it.
bool absorb(Draft& sum, const Draft& product) {
  const bool second = sum.cells[kY] == product.cells[kOut];
  const bool adds = sum.action == Action::Add && (second || sum.cells[kX] == product.cells[kOut]);
  if (!adds && !(sum.action == Action::Sub && second)) return false;
  sum.action = adds ? Action::AddProduct : Action::SubProduct;
  sum.cells = {sum.cells[kOut], product.cells[kX], product.cells[kY], sum.cells[second ? kX : kY]};
  return true;
}

// Appends ops to the last step of a program.
class Writer {
 public:
  explicit Writer(Program& program)
      : ops_(program.scalar_ops), step_(std::get<ScalarStep>(program.steps.back().work)) {}

  // If `read_once`, a single later op of the same element reads the result, and nothing else does.
  void add(Draft next, bool read_once = false) {
    if (product_ && !absorb(next, *product_)) encode(*product_);
    product_.reset();
    if (read_once && next.action == Action::Mul) {
      product_ = next;
    } else {
      encode(next);
    }
  }

 private:
  ScalarOp::Role held_operand(const Draft& next) const {
    if (step_.end == step_.begin) return kOut;
    const ScalarOp& last = ops_.back();
    if (last.code >= ScalarOp::code_of(Action::Kernel, false, kOut) || last.to != next.to)
      return kOut;
    for (int role = kX; role <= next.numbers_read(); ++role) {
      if (next.cells[role] == Cell{last.bases[kOut], last.bytes[kOut]})
        return static_cast<ScalarOp::Role>(role);
    }
    return kOut;
  }

  void encode(const Draft& next) {
    const uint8_t code = ScalarOp::code_of(next.action, size_of(next.to) == 8, held_operand(next));
    ScalarOp op{code, next.op, next.to, next.from, {}, {}};
    for (size_t role = 0; role < next.cells.size(); ++role) {
      op.bases[role] = next.cells[role].base;
      op.bytes[role] = next.cells[role].bytes;
    }
    ops_.push_back(op);
    ++step_.end;
  }

  std::vector<ScalarOp>& ops_;
  ScalarStep& step_;
  std::optional<Draft> product_;  // kept back, for the next op to absorb
};

bool fits_a_cell(const Value& value) {
  return value.location.base <= std::numeric_limits<uint8_t>::max() &&
         8 * (value.location.offset + value.size * value.location.pitch) <=
             std::numeric_limits<uint32_t>::max();
}

bool suits_scalars(const Graph& graph, const Batch& batch) {
  const Task& task = graph.tasks[batch.lanes[0]];
  const Formula& formula = graph.formulas[task.detail];
  const std::span<const Operand> operands = graph.all(task);
  const int64_t elements = std::ssize(batch.lanes) * graph.pattern(operands[0].data).numel();
  const int64_t ops = std::max<int64_t>(std::ssize(formula.terms), 1);
  if ((elements - 1) * ops > kOpsPerLoop + std::ssize(operands) || 8 * ops > kScalarScratchBytes ||
      std::ranges::any_of(formula.terms,
                          [](const Formula::Term& term) { return term.kind != Kind::Map; })) {
    return false;
  }
  return std::ranges::all_of(batch.lanes, [&](Id lane) {
    return std::ranges::all_of(graph.all(graph.tasks[lane]), [&](const Operand& operand) {
      return !operand.shifted() && fits_a_cell(graph.values[operand.data.value]);
    });
  });
}

// `cells` has the element of each output and input, and room for the terms.
void unroll(Lowering& lowering, const Task& task, Write write, std::vector<Cell>& cells) {
  const Graph& graph = lowering.graph;
  const Formula& formula = graph.formulas[task.detail];
  const std::vector<Id>& uses = lowering.uses(task.detail);
  const auto scratch = static_cast<uint32_t>((graph.arena_constants.size() + 7) / 8 * 8);
  Cell* names = cells.data() + task.outputs;
  const auto named = [&](Id name) { return name == kNoId ? Cell{} : names[name]; };
  Writer writer(lowering.program);
  uint64_t stored = 0;
  for (Id i = 0; i < formula.terms.size(); ++i) {
    const Formula::Term& term = formula.terms[i];
    const Id name = formula.inputs + i;
    const auto output = std::ranges::find(formula.results, name) - formula.results.begin();
    const bool direct = output < task.outputs && (output != 0 || write == Write::Store);
    if (direct) stored |= uint64_t{1} << output;
    names[name] = direct ? cells[output] : Cell{kArena, scratch + 8 * i};
    writer.add(draft(term.op, term.to, term.from, names[name], named(term.arguments[0]),
                     named(term.arguments[1]), named(term.arguments[2])),
               !direct && uses[name] == 1);
  }
  for (Id output = task.outputs; output-- > 0;) {
    if ((stored >> output & 1) != 0) continue;
    const DType dtype = graph.values[graph.all(task)[output].data.value].dtype;
    const Cell result = names[formula.results[output]];
    writer.add(output != 0 || write == Write::Store
                   ? draft(Op::Copy, dtype, dtype, cells[output], result)
                   : draft(combining_op(write), dtype, dtype, cells[0], cells[0], result));
  }
}

}  // namespace

bool lower_scalars(Lowering& lowering, const Batch& batch) {
  const Graph& graph = lowering.graph;
  if (!suits_scalars(graph, batch)) return false;
  std::vector<Step>& steps = lowering.program.steps;
  if (steps.empty() || !std::holds_alternative<ScalarStep>(steps.back().work)) {
    const size_t next = lowering.program.scalar_ops.size();
    steps.push_back({ScalarStep{next, next}, lowering.task(batch).place});
  }
  std::vector<Cell> by_operand;
  std::vector<Cell> cells;
  for (const Id lane : batch.lanes) {
    const Task& task = graph.tasks[lane];
    const std::span<const Operand> operands = graph.all(task);
    by_operand.clear();
    for (const Operand& operand : operands) {
      const Value& value = graph.values[operand.data.value];
      graph.pattern(operand.data).for_each([&](int64_t index) {
        const int64_t at =
            value.location.offset + (operand.data.offset + index) * value.location.pitch;
        by_operand.push_back({static_cast<uint8_t>(value.location.base),
                              static_cast<uint32_t>(at * size_of(value.dtype))});
      });
    }
    const size_t numel = by_operand.size() / operands.size();
    cells.resize(operands.size() + graph.formulas[task.detail].terms.size());
    for (size_t element = 0; element < numel; ++element) {
      for (size_t i = 0; i < operands.size(); ++i) cells[i] = by_operand[i * numel + element];
      unroll(lowering, task, lowering.write(batch), cells);
    }
  }
  return true;
}

}  // namespace finegrad::plan
