// Each routine, by its name, as PyTorch's ops. Those take lanes as leading dimensions.
#include <map>

#include "finegrad/export/steps.h"
#include "finegrad/tensor/error.h"

namespace finegrad::exporting {
namespace {

using Terms = std::vector<Term>;

// A call whose operands all have the same lanes.
class Batched {
 public:
  Batched(Writer& writer, const RoutineCall& call)
      : out(writer), inputs(call.inputs), outputs(call.outputs), lanes(call.lanes.size(), 1) {
    for (const Term& input : inputs) {
      for (size_t dim = 0; dim < lanes.size(); ++dim)
        lanes[dim] = std::max(lanes[dim], input.shape[dim]);
    }
    for (Term& input : inputs) {
      Shape shape = input.shape;
      std::ranges::copy(lanes, shape.begin());
      input = expand(out, input, shape);
    }
    for (Term& output : outputs)
      output.shape.insert(output.shape.begin(), lanes.begin(), lanes.end());
  }

  // Without the lanes' dimensions of size 1.
  Shape trimmed(Shape shape) const {
    const auto end = shape.begin() + std::ssize(lanes);
    shape.erase(std::remove(shape.begin(), end, 1), end);
    return shape;
  }
  Name input(size_t i = 0) const { return {tensor_of(out, inputs[i], trimmed(inputs[i].shape))}; }
  // PyTorch does not search or sort truth values.
  Name numbers() const {
    const Term& x = inputs[0];
    if (x.dtype != DType::Bool) return input();
    return {tensor_of(out, apply(out, Op::Copy, {x}, DType::Int32), trimmed(x.shape))};
  }

  Term result(std::string target, Arguments arguments, Keywords keywords = {}, size_t i = 0) const {
    Term term = outputs[i];
    term.tensor = out.call(std::move(target), std::move(arguments), trimmed(term.shape), term.dtype,
                           std::move(keywords));
    return term;
  }
  Term second_of(const Term& pair) const {
    return result("operator.getitem", {Name{pair.tensor}, 1});
  }

  Writer& out;
  Terms inputs, outputs;
  Shape lanes;
};

Terms reduced(const Batched& b, Write write) {
  return {reduce(b.out, write, b.inputs[0], b.inputs[0].shape, b.outputs[0].shape)};
}

Terms sorted(const Batched& b, bool descending) {
  return {b.result("torch.argsort", {b.numbers()},
                   {{"dim", -1}, {"descending", descending}, {"stable", true}})};
}

Terms top(const Batched& b, bool largest) {
  return {b.second_of(
      b.result("torch.topk", {b.numbers(), b.outputs[0].shape.back()}, {{"largest", largest}}))};
}

// s[i] = a[i] * s[i - 1] + b[i], in rounds that each reach twice as far back.
Terms recurrence(const Batched& b) {
  Term factors = b.inputs[0];
  Term sums = b.inputs[1];
  const int last = static_cast<int>(sums.shape.size()) - 1;
  const int64_t length = sums.shape[last];
  for (int64_t gap = 1; gap < length; gap *= 2) {
    const auto head = [&](const Term& x) { return narrow(b.out, x, last, 0, gap); };
    const auto tail = [&](const Term& x) { return narrow(b.out, x, last, gap, length); };
    const auto carried = [&](const Term& x) {
      return apply(b.out, Op::Mul, {tail(factors), narrow(b.out, x, last, 0, length - gap)},
                   x.dtype);
    };
    const Split split{last, {gap, length}};
    sums = cat(b.out, {head(sums), apply(b.out, Op::Add, {carried(sums), tail(sums)}, sums.dtype)},
               split);
    factors = cat(b.out, {head(factors), carried(factors)}, split);
  }
  return {sums};
}

// A stable sort keeps the shape that was recorded, which `torch.nonzero` would have to read.
Terms nonzero(const Batched& b) {
  const Shape& whole = b.inputs[0].shape;
  const Shape sizes(whole.begin() + std::ssize(b.lanes), whole.end());
  const int64_t count = b.outputs[0].shape[b.lanes.size()];
  const Shape rows = {numel(b.lanes), numel(sizes)};
  const Term mask = apply(b.out, Op::Copy, {b.inputs[0].as(rows)}, DType::Int64);
  const auto with = [&](Op op, const Term& x, int64_t y) {
    return apply(b.out, op, {x, Term::number(y, DType::Int64, x.shape.size())},
                 op == Op::Equal ? DType::Bool : DType::Int64);
  };
  const Term holds = with(Op::Equal, reduce(b.out, Write::Sum, mask, rows, {rows[0], 1}), count);
  b.out.check(tensor_of(b.out, holds), "a mask picks another number of elements than it did");
  if (numel(b.outputs[0].shape) == 0) return b.outputs;
  const Id order = b.out.call("torch.argsort", {Name{tensor_of(b.out, mask)}}, rows, DType::Int64,
                              {{"dim", -1}, {"descending", true}, {"stable", true}});
  const Term flat = narrow(b.out, {rows, DType::Int64, order}, 1, 0, count).as({rows[0], count, 1});
  if (sizes.size() == 1) return {flat.as(b.outputs[0].shape)};
  Terms columns;
  Split split{2, {}};
  int64_t inner = rows[1];
  for (const int64_t size : sizes) {
    columns.push_back(with(Op::Remainder, with(Op::FloorDivide, flat, inner /= size), size));
    split.ends.push_back(std::ssize(columns));
  }
  return {cat(b.out, std::move(columns), split).as(b.outputs[0].shape)};
}

Terms sign_and_log(const Batched& b) {
  const Name pair{b.result("torch.linalg.slogdet", {b.input()}).tensor};
  return {b.result("operator.getitem", {pair, 0}), b.result("operator.getitem", {pair, 1}, {}, 1)};
}

using Translation = Terms (*)(const Batched&);

const std::map<std::string_view, Translation>& translations() {
  using B = const Batched&;
  static const std::map<std::string_view, Translation> kAll = {
      {"reduce sum", [](B b) { return reduced(b, Write::Sum); }},
      {"reduce prod", [](B b) { return reduced(b, Write::Product); }},
      {"reduce amax", [](B b) { return reduced(b, Write::Max); }},
      {"reduce amin", [](B b) { return reduced(b, Write::Min); }},
      {"argmax", [](B b) { return Terms{b.result(".argmax", {b.numbers(), -1})}; }},
      {"argmin", [](B b) { return Terms{b.result(".argmin", {b.numbers(), -1})}; }},
      {"cumsum", [](B b) { return Terms{b.result(".cumsum", {b.input(), -1})}; }},
      {"cummax", [](B b) { return Terms{b.second_of(b.result(".cummax", {b.input(), -1}))}; }},
      {"cummin", [](B b) { return Terms{b.second_of(b.result(".cummin", {b.input(), -1}))}; }},
      {"argsort", [](B b) { return sorted(b, false); }},
      {"argsort descending", [](B b) { return sorted(b, true); }},
      {"topk", [](B b) { return top(b, true); }},
      {"topk smallest", [](B b) { return top(b, false); }},
      {"recurrence", recurrence},
      {"nonzero", nonzero},
      {"lgamma", [](B b) { return Terms{b.result("torch.lgamma", {b.input()})}; }},
      {"solve", [](B b) { return Terms{b.result("torch.linalg.solve", {b.input(), b.input(1)})}; }},
      {"det", [](B b) { return Terms{b.result("torch.linalg.det", {b.input()})}; }},
      {"slogdet", sign_and_log},
      {"cholesky", [](B b) { return Terms{b.result("torch.linalg.cholesky", {b.input()})}; }},
  };
  return kAll;
}

Terms call_host(Writer& out, const RoutineCall& call) {
  const int64_t count = numel(call.lanes);
  const auto with_lanes = [&](Shape shape) {
    if (count != 1) shape.insert(shape.begin(), count);
    return shape;
  };
  Arguments inputs, input_kinds, output_kinds, has_lanes;
  for (const Term& input : call.inputs) {
    const Shape own(input.shape.begin() + std::ssize(call.lanes), input.shape.end());
    Shape full = input.shape;
    const bool varies = numel(Shape(full.begin(), full.begin() + std::ssize(call.lanes))) != 1;
    if (varies) std::ranges::copy(call.lanes, full.begin());
    inputs.emplace_back(
        Name{tensor_of(out, expand(out, input, full), varies ? with_lanes(own) : own)});
    input_kinds.emplace_back(Arguments{own, input.dtype});
    has_lanes.emplace_back(varies);
  }
  for (const Term& output : call.outputs)
    output_kinds.emplace_back(Arguments{output.shape, output.dtype});
  const Id all = out.add({.kind = Statement::Kind::Routine,
                          .arguments = {inputs, input_kinds, output_kinds, has_lanes},
                          .number = count,
                          .routine = call.routine});
  if (call.routine->has_effects()) out.keep(all);
  Terms outputs = call.outputs;
  for (int64_t i = 0; i < std::ssize(outputs); ++i) {
    Term& output = outputs[i];
    output.tensor = out.item(all, i, with_lanes(output.shape), output.dtype);
    output.shape.insert(output.shape.begin(), call.lanes.begin(), call.lanes.end());
  }
  return outputs;
}

}  // namespace

Terms translate_routine(Writer& out, const RoutineCall& call) {
  const std::string_view name = call.routine->name();
  if (call.routine->needs_host()) return call_host(out, call);
  const Batched batched(out, call);
  if (constexpr std::string_view kGamma = "polygamma "; name.starts_with(kGamma)) {
    const int order = std::stoi(std::string(name.substr(kGamma.size())));
    return {batched.result("torch.polygamma", {order, batched.input()})};
  }
  const auto found = translations().find(name);
  if (found == translations().end())
    fail("it runs `", name, "`, which has no form in PyTorch's ops");
  Terms results = found->second(batched);
  // Positions need no check when they are used as indices.
  if (name.starts_with("arg") || name.starts_with("topk") || name.starts_with("cumm"))
    results[0].offsets = {1, batched.inputs[0].shape.back()};
  return results;
}

}  // namespace finegrad::exporting
