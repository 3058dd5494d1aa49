#include "finegrad/cuda/translate.h"

#include <algorithm>

#include "finegrad/cuda/share.h"

namespace finegrad::cuda {
namespace {

// A smaller or thinner product is bound by latency or by memory, and a kernel keeps it in the
// graph.
constexpr int64_t kLargeProduct = int64_t{1} << 22;
constexpr int64_t kThinSide = 8;
constexpr int64_t kAlignment = 256;
constexpr std::array<std::byte, 8> kZero = {};

int64_t aligned(int64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// Elements in memory, along each of several dimensions.
struct Elements {
  plan::Address start;
  DType dtype;
  std::vector<Axis> axes;
};

Elements line(plan::Address start, DType dtype, int64_t count, int64_t stride = 1) {
  return {start, dtype, {{count, stride, nullptr}}};
}

Elements at(const plan::Transfer& transfer) {
  const plan::Location& location = transfer.location;
  return line({location.base, location.offset * size_of(transfer.dtype)}, transfer.dtype,
              transfer.size, location.pitch);
}

std::vector<Axis> repeated(std::vector<Axis> axes) {
  for (Axis& axis : axes) axis = {axis.count, 0, nullptr};
  return axes;
}

Nest copy_nest(const Elements& to, const Elements& from, Write write) {
  Nest nest{{1, {}, {0}}, write, {{to.start, to.dtype}, {from.start, from.dtype}}, {}};
  for (size_t dim = 0; dim < to.axes.size(); ++dim)
    nest.dimensions.push_back({from.axes[dim].count, {to.axes[dim], from.axes[dim]}});
  return nest;
}

Nest loop_nest(const plan::Program& program, const plan::LoopStep& step) {
  const plan::Loop& loop = *step.loop;
  Nest nest{program.formulas[loop.formula], loop.write, {}, {}};
  for (const int64_t count : loop.counts) nest.dimensions.push_back({count, {}});
  const plan::Address* start = &program.starts[step.starts];
  for (const plan::Stream& stream : loop.streams) {
    nest.operands.push_back({*start++, stream.dtype, stream.shift, stream.shift_scale});
    auto dimension = nest.dimensions.begin();
    for (const Axis& axis : stream.outer) dimension++->axes.push_back(axis);
    dimension++->axes.push_back(stream.rows);
    dimension->axes.push_back(stream.columns);
  }
  return nest;
}

Elements elements_of(const plan::CallStep& step, const plan::CallStep::Argument& argument) {
  Elements elements{argument.start, argument.dtype, {argument.lanes}};
  elements.axes[0].count = step.lanes;
  const LayoutData& layout = *argument.layout;
  for (int dim = 0; dim < layout.rank(); ++dim)
    elements.axes.push_back(
        {layout.sizes[dim], layout.sizes[dim] == 1 ? 0 : layout.strides[dim], nullptr});
  return elements;
}

// How a routine combines its input, if it is a long reduction.
std::optional<Write> reduction_of(const plan::CallStep& step) {
  constexpr std::pair<std::string_view, Write> kReductions[] = {{"reduce sum", Write::Sum},
                                                                {"reduce prod", Write::Product},
                                                                {"reduce amax", Write::Max},
                                                                {"reduce amin", Write::Min}};
  for (const auto& [name, write] : kReductions) {
    if (step.routine->name() == name) return write;
  }
  return std::nullopt;
}

bool may_fail(const plan::Program& program, const plan::Step& step) {
  if (const auto* call = std::get_if<plan::CallStep>(&step.work)) return !reduction_of(*call);
  const auto* loop = std::get_if<plan::LoopStep>(&step.work);
  return loop != nullptr && std::ranges::any_of(program.formulas[loop->loop->formula].terms,
                                                [](const plan::Formula::Term& term) {
                                                  return term.kind != Kind::Map;
                                                });
}

bool is_strided(const Elements& elements) {
  return std::ranges::all_of(
      elements.axes, [](const Axis& axis) { return axis.table == nullptr && axis.stride >= 0; });
}

bool is_apart(const Elements& elements) {
  return writes_apart(copy_nest(elements, elements, Write::Store).dimensions);
}

class Translator {
 public:
  Translator(const plan::Program& program, size_t inputs)
      : program_(program),
        first_output_(plan::kFirstInput + static_cast<Id>(inputs)),
        scratch_base_(first_output_ + static_cast<Id>(program.outputs.size())),
        writer_(program.bounds, {scratch_base_, 0}) {}

  Translation run() && {
    result_.can_fail = std::ranges::any_of(
        program_.steps, [&](const plan::Step& step) { return may_fail(program_, step); });
    copy_in();
    for (; step_ < program_.steps.size(); ++step_) {
      scratch_end_ = kAlignment;
      std::visit([&](const auto& work) { add(work); }, program_.steps[step_].work);
    }
    for (const plan::Transfer& output : program_.copies_out)
      copy(line({output.base, 0}, output.dtype, output.size), at(output));
    result_.source = writer_.source();
    result_.kernel_count = writer_.kernel_count();
    const std::vector<int64_t> tables = writer_.take_tables();
    result_.tables_start = add_constants(std::as_bytes(std::span(tables))).bytes;
    return std::move(result_);
  }

 private:
  plan::Address add_constants(std::span<const std::byte> bytes) {
    std::vector<std::byte>& all = result_.constants;
    const int64_t start = std::ssize(all);
    all.insert(all.end(), bytes.begin(), bytes.end());
    all.resize(aligned(std::ssize(all)));
    return {plan::kConstants, start};
  }

  void copy_in() {
    add_constants(program_.constants);
    const int64_t bytes = std::ssize(program_.arena_constants);
    copy(line({plan::kArena, 0}, DType::Int64, (bytes + 7) / 8),
         line(add_constants(program_.arena_constants), DType::Int64, (bytes + 7) / 8));
    if (result_.can_fail) {
      copy(line(scratch(8), DType::Int64, 1), line(add_constants(kZero), DType::Int64, 1));
    }
    for (const plan::Transfer& input : program_.copies_in)
      copy(at(input), line({input.base, 0}, input.dtype, input.size));
  }

  // It is free again after the step.
  plan::Address scratch(int64_t bytes) {
    const int64_t start = std::exchange(scratch_end_, scratch_end_ + aligned(bytes));
    result_.scratch_bytes = std::max(result_.scratch_bytes, scratch_end_);
    return {scratch_base_, start};
  }

  int64_t bytes_of(Id base) const {
    if (base == plan::kArena) return program_.arena_bytes;
    const plan::Program::Output& output = program_.outputs[base - first_output_];
    return output.size * size_of(output.dtype);
  }

  // Contiguous room in the scratch for such elements.
  Elements room_for(Elements elements) {
    int64_t stride = 1;
    for (auto axis = elements.axes.rbegin(); axis != elements.axes.rend(); ++axis) {
      *axis = {axis->count, stride, nullptr};
      stride *= axis->count;
    }
    elements.start = scratch(stride * size_of(elements.dtype));
    return elements;
  }

  Elements packed(const Elements& elements) {
    Elements room = room_for(elements);
    copy(room, elements);
    return room;
  }

  void add(KernelCall call) {
    std::vector<Translation::Piece>& pieces = result_.pieces;
    if (pieces.empty() || !std::holds_alternative<Translation::Launches>(pieces.back()))
      pieces.emplace_back(Translation::Launches());
    std::get<Translation::Launches>(pieces.back()).push_back(std::move(call));
  }

  void add(Nest nest) {
    const Workspace workspace{tables_, [&](int64_t bytes) { return scratch(bytes); },
                              [&](Id base) { return bytes_of(base); }};
    for (const Launch& launch : share(std::move(nest), workspace)) {
      if (launch.landing == Launch::Landing::Atomic && is_floating(launch.nest.operands[0].dtype))
        result_.is_repeatable = false;
      add(writer_.write(launch, step_));
    }
  }

  void copy(const Elements& to, const Elements& from, Write write = Write::Store) {
    add(copy_nest(to, from, write));
  }

  void add(const plan::LoopStep& step) { add(loop_nest(program_, step)); }

  void add(const plan::ScalarStep& step) {
    add(writer_.write(std::span(program_.scalar_ops).subspan(step.begin, step.end - step.begin)));
  }

  void add(const plan::ProductStep& step) {
    const plan::Product& product = *step.product;
    const plan::Address* start = &program_.starts[step.starts];
    const auto next = [&](const plan::MatrixStream& matrix) {
      return Elements{*start++, product.dtype, {matrix.lanes, matrix.rows, matrix.columns}};
    };
    const Elements out = next(product.out);
    const Elements a = next(product.a);
    const Elements b = next(product.b);
    const int64_t m = out.axes[1].count;
    const int64_t n = out.axes[2].count;
    const int64_t k = a.axes[2].count;
    const bool is_large =
        out.axes[0].count * m * n * k >= kLargeProduct && std::min({m, n, k}) >= kThinSide;
    const bool is_direct =
        is_large ? is_strided(out) && is_apart(out) : product.add || is_apart(out);
    const Elements target = is_direct ? out : room_for(out);
    if (is_large) {
      multiply_by_library(target, is_strided(a) ? a : packed(a), b, is_direct && product.add);
    } else {
      multiply_by_kernel(target, a, b, is_direct && product.add);
    }
    if (!is_direct) copy(out, target, product.add ? Write::Sum : Write::Store);
  }

  void multiply_by_library(const Elements& out, const Elements& a, const Elements& b, bool adds) {
    const auto matrices = [](const Elements& of) {
      LibraryProduct::Matrices made{of.start, {}, {}};
      std::ranges::transform(of.axes, made.sizes.begin(), &Axis::count);
      std::ranges::transform(of.axes, made.strides.begin(), &Axis::stride);
      return made;
    };
    const LibraryProduct product{out.dtype, adds, matrices(out), matrices(a),
                                 matrices(is_strided(b) ? b : packed(b))};
    result_.pieces.emplace_back(product);
  }

  void multiply_by_kernel(const Elements& out, const Elements& a, const Elements& b, bool adds) {
    const DType dtype = out.dtype;
    if (a.axes[2].count == 0 && !adds) {
      return copy(out, {add_constants(kZero), dtype, repeated(out.axes)});
    }
    const plan::Formula::Term product{Kind::Map, Op::Mul, dtype, dtype, kNoId, {0, 1, kNoId}};
    Nest nest{{2, {product}, {2}},
              Write::Sum,
              {{out.start, dtype}, {a.start, dtype}, {b.start, dtype}},
              {{out.axes[0].count, {out.axes[0], a.axes[0], b.axes[0]}},
               {out.axes[1].count, {out.axes[1], a.axes[1], kStill}},
               {out.axes[2].count, {out.axes[2], kStill, b.axes[2]}},
               {a.axes[2].count, {kStill, a.axes[2], b.axes[1]}}},
              !adds};
    if (std::abs(out.axes[1].stride) == 1) std::swap(nest.dimensions[1], nest.dimensions[2]);
    add(std::move(nest));
  }

  void add(const plan::CallStep& step) {
    if (const std::optional<Write> write = reduction_of(step)) {
      Nest nest = copy_nest(elements_of(step, step.arguments[0]),
                            elements_of(step, step.arguments[1]), *write);
      nest.starts_afresh = true;
      return add(std::move(nest));
    }
    LibraryCall call{&step, {}, failure_code(step_, false)};
    std::vector<std::pair<Elements, Elements>> results;
    for (const plan::CallStep::Argument& argument : step.arguments) {
      const Elements elements = elements_of(step, argument);
      const bool is_output = call.starts.size() < step.outputs;
      const Elements room = is_output ? room_for(elements) : packed(elements);
      call.starts.push_back(room.start.bytes);
      if (is_output) results.emplace_back(elements, room);
    }
    result_.pieces.emplace_back(std::move(call));
    for (const auto& [elements, room] : results) copy(elements, room);
  }

  const plan::Program& program_;
  Id first_output_;
  Id scratch_base_;
  KernelWriter writer_;
  Tables tables_;
  Translation result_;
  size_t step_ = 0;
  int64_t scratch_end_ = 0;
};

}  // namespace

Translation translate(const plan::Program& program, size_t inputs) {
  return Translator(program, inputs).run();
}

std::optional<exec::Miss> miss_of(const plan::Program& program, int64_t status) {
  if (status == 0) return std::nullopt;
  const size_t step = status / 2 - 1;
  return exec::Miss{
      status == failure_code(step, true) ? exec::kIndexOutOfRange : exec::kValueDiffers,
      program.steps.at(step).place};
}

}  // namespace finegrad::cuda
