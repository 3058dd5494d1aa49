// Unrolls a batch of a few elements into ops on single numbers.
#include <limits>

#include "finegrad/plan/lowering.h"

namespace finegrad::plan {
namespace {

using Code = ScalarOp::Code;
using Cell = ScalarOp::Cell;

// A loop's fixed cost is about that of this many scalar ops, and one more for each operand.
constexpr int64_t kOpsPerLoop = 6;

Code code_of(Op op, DType to, DType from) {
  if (to != from) return Code::Kernel;
  if (op == Op::Copy && to != DType::Bool) return size_of(to) == 4 ? Code::Move4 : Code::Move8;
  if (!is_floating(to)) return Code::Kernel;
  const bool wide = to == DType::Float64;
  switch (op) {
    case Op::Add:
      return wide ? Code::AddDouble : Code::AddFloat;
    case Op::Sub:
      return wide ? Code::SubDouble : Code::SubFloat;
    case Op::Mul:
      return wide ? Code::MulDouble : Code::MulFloat;
    case Op::Div:
      return wide ? Code::DivDouble : Code::DivFloat;
    default:
      return Code::Kernel;
  }
}

ScalarOp scalar_op(Op op, DType to, DType from, Cell out, Cell x, Cell y = {}, Cell z = {}) {
  if (op == Op::Square && is_floating(to)) return scalar_op(Op::Mul, to, from, out, x, x);
  return {code_of(op, to, from), out, x, y, z, kernels::map_kernel(op, to, from)};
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
      const Value& value = graph.values[operand.data.value];
      return !operand.shifted() &&
             8 * (value.location.offset + value.size * value.location.pitch) <=
                 std::numeric_limits<uint32_t>::max();
    });
  });
}

// `cells` has the element of each output and input, and room for the terms.
void unroll(const Graph& graph, const Task& task, Write write, std::vector<Cell>& cells,
            std::vector<ScalarOp>& ops) {
  const Formula& formula = graph.formulas[task.detail];
  const auto scratch = static_cast<uint32_t>((graph.arena_constants.size() + 7) / 8 * 8);
  Cell* names = cells.data() + task.outputs;
  const auto named = [&](Id name) { return name == kNoId ? Cell{} : names[name]; };
  uint64_t stored = 0;
  for (Id i = 0; i < formula.terms.size(); ++i) {
    const Formula::Term& term = formula.terms[i];
    const auto output =
        std::ranges::find(formula.results, formula.inputs + i) - formula.results.begin();
    const bool direct = output < task.outputs && (output != 0 || write == Write::Store);
    if (direct) stored |= uint64_t{1} << output;
    const Cell out = names[formula.inputs + i] =
        direct ? cells[output] : Cell{kArena, scratch + 8 * i};
    ops.push_back(scalar_op(term.op, term.to, term.from, out, named(term.arguments[0]),
                            named(term.arguments[1]), named(term.arguments[2])));
  }
  for (Id output = task.outputs; output-- > 0;) {
    if ((stored >> output & 1) != 0) continue;
    const DType dtype = graph.values[graph.all(task)[output].data.value].dtype;
    const Cell result = names[formula.results[output]];
    ops.push_back(output != 0 || write == Write::Store
                      ? scalar_op(Op::Copy, dtype, dtype, cells[output], result)
                      : scalar_op(combining_op(write), dtype, dtype, cells[0], cells[0], result));
  }
}

}  // namespace

bool lower_scalars(Lowering& lowering, const Batch& batch) {
  const Graph& graph = lowering.graph;
  if (!suits_scalars(graph, batch)) return false;
  std::vector<Step>& steps = lowering.program.steps;
  if (steps.empty() || !std::holds_alternative<ScalarStep>(steps.back().work)) {
    steps.push_back({ScalarStep{}, lowering.task(batch).place});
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
        by_operand.push_back(
            {value.location.base, static_cast<uint32_t>(at * size_of(value.dtype))});
      });
    }
    const size_t numel = by_operand.size() / operands.size();
    cells.resize(operands.size() + graph.formulas[task.detail].terms.size());
    for (size_t element = 0; element < numel; ++element) {
      for (size_t i = 0; i < operands.size(); ++i) cells[i] = by_operand[i * numel + element];
      unroll(graph, task, lowering.write(batch), cells,
             std::get<ScalarStep>(steps.back().work).ops);
    }
  }
  return true;
}

}  // namespace finegrad::plan
