#include "finegrad/export/translate.h"

#include <cmath>

#include "finegrad/export/memory.h"
#include "finegrad/export/steps.h"
#include "finegrad/plan/stages.h"

namespace finegrad::exporting {
namespace {

using plan::Operand;
using plan::Task;

// A lane that no gradient reaches would get zeros from its step's backward, and turn them into NaN
// at an infinite slope. So it gets a step apart from the others.
void part_by_gradient(plan::Graph& graph, const std::vector<bool>& is_differentiated) {
  std::vector<bool> is_reached(graph.values.size());
  for (size_t i = 0; i < is_differentiated.size(); ++i) {
    if (is_differentiated[i]) is_reached[graph.kept[i].value] = true;
  }
  const auto leads_on = [&](const Operand& out) {
    return is_reached[out.data.value] && is_floating(graph.values[out.data.value].dtype);
  };
  for (auto task = graph.tasks.rbegin(); task != graph.tasks.rend(); ++task) {
    if (std::ranges::none_of(graph.outputs_of(*task), leads_on)) {
      const bool draws = task->kind == Kind::Call && graph.routines[task->detail]->has_effects();
      if (!draws) task->site = ~task->site;
      continue;
    }
    for (const Operand& input : graph.inputs_of(*task)) is_reached[input.data.value] = true;
  }
}

class Translator {
 public:
  Translator(const plan::Graph& graph, const plan::Schedule& steps, Blocks& blocks)
      : graph_(graph), blocks_(blocks), out_(blocks.out), memory_(blocks, graph, steps) {
    for (Id step = 0; step < steps.size(); ++step) {
      batch_ = &steps[step];
      memory_.begin_step(step);
      out_.place = task().place;
      frame_ = find_frame();
      if (task().kind == Kind::Call) {
        call();
      } else if (task().kind == Kind::Product) {
        product();
      } else {
        map();
      }
    }
    out_.place = 0;
  }

  const Memory& memory() const { return memory_; }

 private:
  const Task& task() const { return graph_.tasks[batch_->lanes[0]]; }
  const Operand& operand(Id slot) const { return graph_.all(task())[slot]; }

  Places places(Id slot, plan::Place Operand::* part = &Operand::data) const {
    Places all;
    all.reserve(batch_->lanes.size());
    for (const Id lane : batch_->lanes) all.push_back(graph_.all(graph_.tasks[lane])[slot].*part);
    return all;
  }

  Frame find_frame() const {
    Nesting lanes(std::ssize(batch_->lanes));
    std::optional<Nesting> row;
    for (Id slot = 0; slot < task().outputs + task().inputs; ++slot) {
      std::vector<Id> values;
      lanes.fit(slot < task().outputs ? memory_.positions(places(slot), values)
                                      : memory_.addresses(places(slot)));
      if (operand(slot).shifted()) lanes.fit(memory_.addresses(places(slot, &Operand::shift)));
      const plan::Pattern& pattern = graph_.pattern(operand(slot).data);
      if (pattern.table.empty() || pattern.layout->rank() != 1) continue;
      if (!row) row.emplace(pattern.numel());
      row->fit(Shape(pattern.table.begin(), pattern.table.end()));
    }
    for (Id slot = task().outputs; slot < task().outputs + task().inputs; ++slot)
      blocks_.suggest(lanes, memory_.addresses(places(slot)));
    return {lanes.shape(), row ? row->shape() : Shape()};
  }

  std::optional<Term> shift(Id slot) {
    if (!operand(slot).shifted()) return {};
    return memory_.read(frame_, places(slot, &Operand::shift));
  }
  Term read(Id slot) { return memory_.read(frame_, places(slot), shift(slot)); }
  Memory::Target target(Id slot) { return memory_.target(frame_, places(slot), shift(slot)); }
  Shape sizes(Id slot) const {
    const Dims& dims = graph_.pattern(operand(slot).data).layout->sizes;
    return {dims.begin(), dims.end()};
  }

  void map() {
    const plan::Formula& formula = graph_.formulas[task().detail];
    std::vector<Term> inputs;
    for (Id slot = 0; slot < task().inputs; ++slot) inputs.push_back(read(task().outputs + slot));
    if (formula.terms.empty()) return memory_.write(task().write, target(0), inputs[0]);
    const plan::Formula::Term& term = formula.terms[0];
    std::vector<Term> operands;
    for (const Id argument : term.arguments) {
      if (argument != kNoId) operands.push_back(inputs[argument]);
    }
    if (term.kind == Kind::Check) return check(operands[0], operands[1]);
    Term result = term.kind == Kind::Index ? index(operands[0], graph_.bounds[term.bound])
                                           : apply(out_, term.op, std::move(operands), term.to);
    memory_.write(task().write, target(0), std::move(result));
  }

  Term test(Op op, std::vector<Term> operands) {
    return apply(out_, op, std::move(operands), DType::Bool);
  }
  void require(const Term& truth, std::string message) {
    out_.check(tensor_of(out_, truth, squeezed(truth.shape)), std::move(message));
  }

  void check(const Term& value, const Term& expected) {
    if (value.is_constant()) return;
    const bool is_truth = value.dtype == DType::Bool && expected.is(true);
    Term same = is_truth ? value : test(Op::Equal, {value, expected});
    const auto is_nan = [&](int64_t bits) {
      return std::isnan(scalar_of(bits, expected.dtype).as<double>());
    };
    if (std::ranges::any_of(expected.bits, is_nan)) {
      const Term both =
          test(Op::BitwiseAnd, {test(Op::IsNan, {value}), test(Op::IsNan, {expected})});
      same = test(Op::BitwiseOr, {same, both});
    }
    require(same, "a value that Python read from a tensor differs from the one exported with");
  }

  Term index(const Term& given, const Bound& bound) {
    Term index = apply(out_, Op::Copy, {plain(out_, given)}, DType::Int64);
    if (index.is_constant()) {
      for (int64_t& at : index.bits) at = (at < 0 ? at + bound.size : at) * bound.stride;
      return index;
    }
    const auto number = [&](int64_t value) {
      return Term::number(value, DType::Int64, index.shape.size());
    };
    const bool fits =
        given.offsets && given.offsets->scale == 1 && given.offsets->count <= bound.size;
    if (!fits) {
      require(test(Op::BitwiseAnd,
                   {test(Op::GreaterEqual, {index, number(bound.wraps ? -bound.size : 0)}),
                    test(Op::Less, {index, number(bound.size)})}),
              "an index is out of range for a dimension of size " + std::to_string(bound.size));
    }
    if (bound.stride == 0 || bound.size == 1) return number(0);
    // After a check that does not raise, this also keeps a bad index within the tensor.
    if (!fits && (bound.wraps || !out_.raises()))
      index = apply(out_, Op::Remainder, {index, number(bound.size)}, DType::Int64);
    index.offsets = {bound.stride, bound.size};
    return index;
  }

  void product() {
    const Term a = read(1);
    const Term b = read(2);
    Memory::Target result = target(0);
    Shape full = result.walk.shape;
    full.push_back(sizes(1)[1]);
    const Shape moving = result.walk.moving_shape();
    std::vector<bool> summed(frame_.lanes.size());
    for (size_t dim = 0; dim < summed.size(); ++dim) {
      summed[dim] = task().write != Write::Store && moving[dim] != full[dim];
      if (summed[dim]) result.walk.shape[dim] = 1;
    }
    memory_.write(task().write, std::move(result), translate_product(out_, a, b, full, summed));
  }

  void call() {
    RoutineCall call{graph_.routines[task().detail], frame_.lanes, {}, {}};
    if (call.routine->name() == "warning") return;
    for (Id slot = 0; slot < task().outputs; ++slot)
      call.outputs.push_back({sizes(slot), graph_.values[operand(slot).data.value].dtype});
    for (Id slot = task().outputs; slot < task().outputs + task().inputs; ++slot) {
      const Term input = plain(out_, read(slot));
      Shape shape = sizes(slot);
      shape.insert(shape.begin(), input.shape.begin(),
                   input.shape.begin() + std::ssize(call.lanes));
      call.inputs.push_back(expand(out_, input, shape));
    }
    const std::vector<Term> results = translate_routine(out_, call);
    for (Id slot = 0; slot < results.size(); ++slot)
      memory_.write(Write::Store, target(slot), results[slot]);
  }

  const plan::Graph& graph_;
  const Blocks& blocks_;
  Writer& out_;
  Memory memory_;
  const plan::Batch* batch_ = nullptr;
  Frame frame_;
};

}  // namespace

Shape translate(const plan::Source& source, const Order& order, Blocks& blocks) {
  Trace trace = source.trace;
  plan::Request request;
  for (const plan::Location& input : order.inputs)
    request.inputs.push_back({{input.base, ~input.offset, input.pitch}, false});
  request.kept = order.results;
  request.is_reverse_sweep = source.request.is_reverse_sweep;

  plan::regroup(trace, request);
  plan::Builder builder;
  plan::Graph& graph = builder.graph;
  plan::rename(std::move(trace), request, true, builder);
  plan::prune(graph);
  if (!order.is_differentiated.empty()) part_by_gradient(graph, order.is_differentiated);
  // PyTorch runs one op at a time, and an op by itself is lifted out of more loops.
  plan::fuse(graph, false);
  const plan::Schedule steps = plan::schedule(graph, true, request.is_reverse_sweep, false);
  return Translator(graph, steps, blocks).memory().addresses(graph.kept);
}

plan::Location input_location(int64_t address, int64_t size, Id number) {
  return {size <= plan::kSmall ? plan::kArena : plan::kFirstInput + number, address};
}

std::vector<TraceBuffer> inputs_of(const Trace& trace) {
  std::vector<TraceBuffer> inputs;
  for (const TraceBuffer& buffer : trace.buffers) {
    if (buffer.origin == TraceBuffer::Origin::Input) inputs.push_back(buffer);
  }
  return inputs;
}

}  // namespace finegrad::exporting
