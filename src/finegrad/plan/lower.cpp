#include "finegrad/plan/lowering.h"
#include "finegrad/plan/stages.h"
#include "finegrad/plan/usage.h"

namespace finegrad::plan {
namespace {

CallStep lower_call(Lowering& lowering, const Batch& batch) {
  const Task& task = lowering.task(batch);
  CallStep step{lowering.graph.routines[task.detail], std::ssize(batch.lanes), task.outputs, {}};
  for (Id slot = 0; slot < task.outputs + task.inputs; ++slot) {
    const Spread spread = lowering.spread(batch, slot);
    Dims strides = spread.pattern->layout->strides;
    for (int64_t& stride : strides) stride *= spread.pitch;
    step.arguments.push_back(
        {spread.start, spread.lanes, Layout(spread.pattern->layout->sizes, strides), spread.dtype});
  }
  lowering.program.has_effects |= step.routine->has_effects();
  lowering.program.work += step.lanes * step.routine->work();
  return step;
}

}  // namespace

Op combining_op(Write write) {
  switch (write) {
    case Write::Product:
      return Op::Mul;
    case Write::Max:
      return Op::Maximum;
    case Write::Min:
      return Op::Minimum;
    default:
      return Op::Add;
  }
}

const int64_t* Lowering::table(std::span<const int64_t> positions) {
  const auto fresh = static_cast<Id>(program.tables.size());
  const Id id = table_ids_.intern(hash_elements(positions), fresh, [&](Id other) {
    return std::ranges::equal(program.tables[other], positions);
  });
  if (id == fresh) program.tables.emplace_back(positions.begin(), positions.end());
  return program.tables[id].data();
}

Axis Lowering::axis(std::span<const int64_t> positions) {
  const int64_t count = std::ssize(positions);
  const int64_t stride = count > 1 ? positions[1] : 0;
  for (int64_t i = 0; i < count; ++i) {
    if (positions[i] != i * stride) return {count, 0, table(positions)};
  }
  return {count, stride, nullptr};
}

Spread Lowering::spread(const Batch& batch, Id slot, Place Operand::* part) {
  const auto place = [&](Id lane) -> const Place& {
    return graph.all(graph.tasks[lane])[slot].*part;
  };
  const auto element = [&](Id lane) { return graph.start_of(place(lane)); };
  const Value& value = graph.values[place(batch.lanes[0]).value];
  const int64_t first = element(batch.lanes[0]);
  Axis lanes{1, 0, nullptr};
  if (batch.lanes.size() > 1) {
    positions_.clear();
    for (const Id lane : batch.lanes) positions_.push_back(element(lane) - first);
    lanes = axis(positions_);
  }
  return {{value.location.base, first * size_of(value.dtype)},
          value.dtype,
          value.location.pitch,
          &graph.pattern(place(batch.lanes[0])),
          lanes};
}

bool Lowering::lanes_write_apart(const Batch& batch) const {
  if (write(batch) != Write::Sum) return !batch.ordered;
  return !sums_may_meet(graph, batch);
}

const std::vector<Id>& Lowering::uses(Id formula) {
  uses_.resize(graph.formulas.size());
  std::vector<Id>& counts = uses_[formula];
  if (!counts.empty()) return counts;
  const Formula& of = graph.formulas[formula];
  counts.resize(of.inputs + of.terms.size());
  for (const Formula::Term& term : of.terms) {
    for (const Id argument : term.arguments) {
      if (argument != kNoId) ++counts[argument];
    }
  }
  for (const Id result : of.results) ++counts[result];
  return counts;
}

Lowering::Operands Lowering::operands(const Batch& batch) {
  const Task& first = task(batch);
  const std::span<const Operand> all = graph.all(first);
  form_ = {static_cast<int64_t>(first.kind),
           first.detail,
           static_cast<int64_t>(first.write),
           batch.overwrites,
           batch.ordered,
           std::ssize(batch.lanes),
           lanes_write_apart(batch)};
  spreads_.clear();
  for (Id slot = 0; slot < all.size(); ++slot) spreads_.push_back(spread(batch, slot));
  for (Id slot = 0; slot < all.size(); ++slot) {
    form_.push_back(all[slot].shifted() ? 1 : 0);
    if (all[slot].shifted()) spreads_.push_back(spread(batch, slot, &Operand::shift));
  }
  const size_t starts = program.starts.size();
  for (const Spread& each : spreads_) {
    program.starts.push_back(each.start);
    form_.insert(form_.end(), {static_cast<int64_t>(each.dtype), each.pitch,
                               each.pattern - graph.patterns.data(), each.lanes.stride,
                               reinterpret_cast<intptr_t>(each.lanes.table)});
  }
  const Id form = form_ids_.intern_in(forms_, hash_elements<int64_t>(form_), form_);
  bodies_.resize(forms_.size(), kNoId);
  return {spreads_, starts, bodies_[form]};
}

void lower(const Graph& graph, const Schedule& steps, const Request& request, Program& program) {
  program.formulas = graph.formulas;
  program.bounds = graph.bounds;
  Lowering lowering(graph, program);
  UsageBuilder usage(graph, request);
  for (const Batch& batch : steps) {
    const Task& task = lowering.task(batch);
    if (task.kind == Kind::Call) {
      program.steps.push_back({lower_call(lowering, batch), task.place});
    } else if (task.kind == Kind::Product) {
      program.steps.push_back({lower_product(lowering, batch), task.place});
    } else if (!lower_scalars(lowering, batch)) {
      program.steps.push_back({lower_loop(lowering, batch), task.place});
    }
    usage.add(batch, static_cast<Id>(program.steps.size() - 1));
  }
  program.usage = std::make_shared<Usage>(usage.finish());
}

}  // namespace finegrad::plan
