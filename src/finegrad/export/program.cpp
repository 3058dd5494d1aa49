#include "finegrad/export/program.h"

#include <map>

#include "finegrad/export/translate.h"

namespace finegrad::exporting {
namespace {

constexpr int64_t kWidestItem = 8;

// The first `size` elements of some bytes.
Term typed(Writer& out, Id bytes, int64_t size, DType dtype) {
  const int64_t length = size * size_of(dtype);
  const Id part = out.view("operator.getitem", bytes, {Slice{.stop = length}}, {length});
  return {{size}, dtype, out.view(".view", part, {dtype}, {size}, dtype)};
}

std::vector<plan::Location> take_inputs(const plan::Source& source, Blocks& blocks) {
  Writer& out = blocks.out;
  const std::vector<TraceBuffer> buffers = inputs_of(source.trace);
  const std::vector<plan::Request::Input>& inputs = source.request.inputs;
  using Part = std::pair<Id, DType>;  // of an arena
  std::map<Part, int64_t> sizes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const plan::Location& at = inputs[i].location;
    int64_t& size = sizes[{at.base, buffers[i].dtype}];
    if (buffers[i].size != 0)
      size = std::max(size, at.offset + (buffers[i].size - 1) * at.pitch + 1);
  }
  std::map<Part, int64_t> starts;
  std::vector<plan::Location> locations;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const plan::Location& at = inputs[i].location;
    const DType dtype = buffers[i].dtype;
    const Id number = at.base - plan::kFirstInput;
    const int64_t size = sizes[{at.base, dtype}];
    const auto [start, is_new] = starts.try_emplace({at.base, dtype});
    if (is_new) {
      const Id given = out.input(number, {size}, dtype);
      start->second = blocks.add(Numbered::in_order(
          inputs[i].whole_base ? Term{{size}, dtype, given} : typed(out, given, size, dtype)));
    }
    locations.push_back(inputs[i].whole_base
                            ? input_location(start->second, size, number)
                            : plan::Location{at.base, start->second + at.offset, at.pitch});
  }
  return locations;
}

// Values of one kind from one block are written together.
Id fill_arena(const plan::Program& program, std::span<const int64_t> addresses, Blocks& blocks) {
  Writer& out = blocks.out;
  const plan::Source& source = *program.source;
  using Kind = std::tuple<DType, int64_t, int64_t, Id>;  // with size, pitch and block
  std::map<Kind, std::map<int64_t, int64_t>> moves;      // the address for each offset in the arena
  for (size_t i = 0; i < addresses.size(); ++i) {
    const TraceBuffer& buffer = source.trace.buffers[source.request.kept[i]];
    const plan::Location& at = program.kept[i];
    if (buffer.size != 0)
      moves[{buffer.dtype, buffer.size, at.pitch, block_of(addresses[i])}][at.offset] =
          addresses[i];
  }
  const int64_t bytes = (program.arena_bytes + kWidestItem - 1) / kWidestItem * kWidestItem;
  const Id arena = out.call("torch.empty", Arguments(1, Shape{bytes}), {bytes}, DType::Bool,
                            {{"dtype", Global{"torch.uint8"}}, {"device", Global{}}});
  std::map<DType, int64_t> starts;
  for (const auto& [kind, places] : moves) {
    const auto [dtype, size, pitch, block] = kind;
    const auto [start, is_new] = starts.try_emplace(dtype);
    if (is_new)
      start->second =
          blocks.add(Numbered::in_order(typed(out, arena, bytes / size_of(dtype), dtype)));
    Shape to, from;
    for (const auto& [offset, address] : places) {
      to.push_back(start->second + offset);
      from.push_back(address);
    }
    Nesting nesting(std::ssize(to));
    nesting.fit(to);
    nesting.fit(from);
    blocks.write({Write::Store, 0}, Walk::of_rows(nesting.shape(), to, size, pitch), {},
                 blocks.read(Walk::of_rows(nesting.shape(), from, size, 1), dtype));
  }
  return arena;
}

}  // namespace

Listing export_program(const plan::Program& program) {
  const plan::Source& source = *program.source;
  Writer out(false);
  Blocks blocks(out);
  Order order{take_inputs(source, blocks), source.request.outputs};
  order.results.insert(order.results.end(), source.request.kept.begin(), source.request.kept.end());
  const Shape addresses = translate(source, order, blocks);

  Arguments results(
      1, Name{fill_arena(program, std::span(addresses).subspan(program.outputs.size()), blocks)});
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    const auto [dtype, size] = program.outputs[i];
    results.emplace_back(Name{blocks.read_out(addresses[i], {size}, dtype)});
  }
  results.push_back(out.verdict());
  return std::move(out).finish(std::move(results));
}

}  // namespace finegrad::exporting
