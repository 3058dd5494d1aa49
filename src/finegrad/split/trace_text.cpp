#include "finegrad/split/trace_text.h"

#include <map>
#include <sstream>

#include "finegrad/split/view_text.h"

namespace finegrad {
namespace {

constexpr size_t kMostUnfolded = 100;
constexpr size_t kMostLines = 400;
constexpr std::string_view kIndent = "    ";

std::string_view symbol_of(Op op) {
  static const std::map<Op, std::string_view> symbols = {
      {Op::Add, "+"},        {Op::Sub, "-"},     {Op::Mul, "*"},          {Op::Div, "/"},
      {Op::Pow, "**"},       {Op::Equal, "=="},  {Op::NotEqual, "!="},    {Op::Less, "<"},
      {Op::LessEqual, "<="}, {Op::Greater, ">"}, {Op::GreaterEqual, ">="}};
  const auto found = symbols.find(op);
  return found == symbols.end() ? std::string_view() : found->second;
}

bool adds(Write write) { return write == Write::Add || write == Write::Sum; }

// The dimensions along which an instruction combines many values into one element.
Dims reduced_dims(const Access& out) {
  Dims dims;
  for (int dim = 0; dim < out.layout->rank(); ++dim) {
    const bool is_moved = out.shift != kNoId && out.shift_layout->strides[dim] != 0;
    if (out.layout->sizes[dim] > 1 && out.layout->strides[dim] == 0 && !is_moved)
      dims.push_back(dim);
  }
  return dims;
}

// The elements that it writes, each once.
Access target_of(Access out) {
  const Dims reduced = reduced_dims(out);
  for (int i = reduced.size() - 1; i >= 0; --i)
    out.layout = out.layout.without(static_cast<int>(reduced[i]));
  return out;
}

std::string number_text(const std::byte* data, DType dtype) {
  std::ostringstream text;
  text << std::boolalpha;
  with_type(dtype, [&]<class T>(T) { text << Scalar::load(data, dtype).as<T>(); });
  return text.str();
}

}  // namespace

// A buffer is shown in the shape of the first access to all of it.
TraceText::TraceText(Trace trace, char prefix)
    : trace_(std::move(trace)), buffers_(trace_.buffers.size()), prefix_(prefix) {
  for (size_t id = 0; id < buffers_.size(); ++id)
    buffers_[id].variable.layout = Layout::contiguous({trace_.buffers[id].size});
  for (auto next = trace_.instructions.rbegin(); next != trace_.instructions.rend(); ++next) {
    for (const Access& access : trace_.all(*next)) {
      const Access whole = access.shift == kNoId ? target_of(access) : access;
      if (trace_.is_whole(whole)) buffers_[access.buffer].variable.layout = whole.layout;
    }
    for (const Access& access : trace_.outputs(*next)) ++buffers_[access.buffer].writes;
  }
}

const TraceText::Variable& TraceText::variable(Id buffer) {
  Variable& found = buffers_[buffer].variable;
  if (!found.name.empty()) return found;
  const Id model = buffers_[buffer].model;
  found.name = model != kNoId ? variable(model).name : prefix_ + std::to_string(++temporaries_);
  return found;
}

std::span<const std::byte> TraceText::constant(Id buffer) const {
  const TraceBuffer& values = trace_.buffers[buffer];
  if (values.origin != TraceBuffer::Origin::Constant || buffers_[buffer].writes != 0) return {};
  return std::span(trace_.constants).subspan(values.index, values.size * size_of(values.dtype));
}

std::string TraceText::operand(const Access& access) {
  const TraceBuffer& buffer = trace_.buffers[access.buffer];
  if (const auto bytes = constant(access.buffer); buffer.size == 1 && !bytes.empty()) {
    int64_t aligned = 0;
    std::ranges::copy(bytes, reinterpret_cast<std::byte*>(&aligned));
    return number_text(reinterpret_cast<std::byte*>(&aligned), buffer.dtype);
  }
  if (buffer.origin == TraceBuffer::Origin::Zeros && buffers_[access.buffer].writes == 0)
    return "0";
  const Variable& shown = variable(access.buffer);
  const std::string text =
      shown.name + view_text(shown.layout, access.layout, access.offset - shown.offset);
  return access.shift == kNoId ? text : text + "[+" + variable(access.shift).name + ']';
}

// A copy of all of a tensor, where neither changes again, is not worth a line.
bool TraceText::takes_name_of_source(const Instruction& instruction) {
  if (instruction.kind != Kind::Map || instruction.op != Op::Copy) return false;
  const Access& out = trace_.outputs(instruction)[0];
  const Access& in = trace_.inputs(instruction)[0];
  const TraceBuffer& target = trace_.buffers[out.buffer];
  const bool stores = instruction.write == Write::Store ||
                      (adds(instruction.write) && target.origin == TraceBuffer::Origin::Zeros);
  const int64_t own_writes = trace_.buffers[in.buffer].origin == TraceBuffer::Origin::Input ? 0 : 1;
  if (!stores || !trace_.is_whole(out) || !trace_.is_whole(in) || !(out.layout == in.layout) ||
      target.dtype != trace_.buffers[in.buffer].dtype || buffers_[out.buffer].writes != 1 ||
      buffers_[in.buffer].writes != own_writes || !buffers_[out.buffer].variable.name.empty()) {
    return false;
  }
  define(out.buffer, variable(in.buffer));
  return true;
}

std::string TraceText::map_expression(const Instruction& instruction) {
  const Access& out = trace_.outputs(instruction)[0];
  const std::span<const Access> in = trace_.inputs(instruction);
  std::string text = operand(in[0]);
  if (const std::string_view symbol = symbol_of(instruction.op); !symbol.empty())
    return text + ' ' + std::string(symbol) + ' ' + operand(in[1]);
  if (instruction.op == Op::Neg) return '-' + text;
  if (instruction.op != Op::Copy) {
    for (const Access& other : in.subspan(1)) text += ", " + operand(other);
    return std::string(info(instruction.op).name) + '(' + text + ')';
  }
  const DType dtype = trace_.buffers[out.buffer].dtype;
  if (dtype != trace_.buffers[in[0].buffer].dtype)
    text += ".to(" + std::string(name_of(dtype)) + ')';
  constexpr std::string_view kReductions[kWriteCount] = {"", "sum", "sum", "prod", "amax", "amin"};
  const Dims reduced = reduced_dims(out);
  if (reduced.empty()) return text;
  return text + '.' + std::string(kReductions[static_cast<int>(instruction.write)]) + '(' +
         list_text(reduced) + ')';
}

std::string TraceText::expression(const Instruction& instruction) {
  if (instruction.kind == Kind::Map) return map_expression(instruction);
  const std::span<const Access> in = trace_.inputs(instruction);
  std::string text = in.empty() ? "" : operand(in[0]);
  if (instruction.kind == Kind::Index) return "offsets(" + text + ')';
  if (instruction.kind == Kind::Check) return "assert " + text + " == " + operand(in[1]);
  if (instruction.kind == Kind::Product) return text + " @ " + operand(in[1]);
  for (size_t i = 1; i < in.size(); ++i) text += ", " + operand(in[i]);
  return std::string(trace_.routines[instruction.detail]->name()) + '(' + text + ')';
}

std::string TraceText::statement(const Instruction& instruction, int64_t count) {
  constexpr std::string_view kWrites[kWriteCount] = {"=", "+=", "+=", "*=", "max=", "min="};
  const std::string value = expression(instruction);
  std::string before;
  std::string targets;
  std::string notes;
  Write write = instruction.write;
  for (const Access& access : trace_.outputs(instruction)) {
    const Access out = instruction.kind == Kind::Map ? target_of(access) : access;
    const TraceBuffer& buffer = trace_.buffers[out.buffer];
    targets += (targets.empty() ? "" : ", ") + operand(out);
    if (std::exchange(buffers_[out.buffer].is_written, true)) continue;
    const Variable& shown = variable(out.buffer);
    const bool is_zeros = buffer.origin == TraceBuffer::Origin::Zeros;
    if (!is_zeros && buffer.origin != TraceBuffer::Origin::Result) continue;
    if (trace_.is_whole(out) && count == 1) {
      if (adds(write)) write = Write::Store;
      notes += (notes.empty() ? "" : ", ") + type_text(buffer.dtype, shown.layout);
    } else if (trace_.is_whole(out) && buffers_[out.buffer].writes == 1) {
      if (adds(write)) write = Write::Store;
    } else {
      before += std::string(kIndent) + shown.name + (is_zeros ? " = zeros(" : " = empty(") +
                list_text(shown.layout->sizes) + ")\n";
    }
  }
  if (count > 1) notes = std::to_string(count) + " times";
  if (!targets.empty()) targets += ' ' + std::string(kWrites[static_cast<int>(write)]) + ' ';
  return before + std::string(kIndent) + targets + value + (notes.empty() ? "" : "  # " + notes) +
         '\n';
}

std::string TraceText::lines(size_t begin, size_t end) {
  struct Line {
    const Instruction* first;
    int64_t count;
  };
  std::vector<Line> found;
  std::map<std::tuple<uint64_t, Kind, Op, Write>, size_t> places;
  for (size_t i = begin; i < end; ++i) {
    const Instruction& instruction = trace_.instructions[i];
    const uint64_t site = end - begin > kMostUnfolded ? instruction.site : i;
    const auto [place, is_new] = places.try_emplace(
        {site, instruction.kind, instruction.op, instruction.write}, found.size());
    if (is_new) found.push_back({&instruction, 0});
    Line& line = found[place->second];
    ++line.count;
    for (Id k = 0; k < std::min(instruction.outputs, line.first->outputs); ++k) {
      const Id own = trace_.outputs(instruction)[k].buffer;
      const Id shown = trace_.outputs(*line.first)[k].buffer;
      if (shown < own && buffers_[own].model == kNoId) buffers_[own].model = shown;
    }
  }
  std::string text;
  for (const Line& line : std::span(found).first(std::min(found.size(), kMostLines))) {
    if (!takes_name_of_source(*line.first)) text += statement(*line.first, line.count);
  }
  if (found.size() <= kMostLines) return text;
  return text + std::string(kIndent) + "# and " + std::to_string(found.size() - kMostLines) +
         " more lines\n";
}

}  // namespace finegrad
