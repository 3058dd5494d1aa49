#include "finegrad/export/memory.h"

#include "finegrad/plan/lowering.h"
#include "finegrad/trace/primitives.h"

namespace finegrad::exporting {
namespace {

// The backward of a change in place copies the gradient of the whole tensor, so cells leave a block
// that is this many times their size.
constexpr int64_t kLargestShare = 4;
// A constant that would be stretched past this many elements is a tensor's view instead.
constexpr int64_t kLargestStretched = 1024;

bool is_run_time(const std::optional<Term>& shift) { return shift && !shift->is_constant(); }

std::optional<Term> run_time(const std::optional<Term>& shift) {
  return is_run_time(shift) ? shift : std::nullopt;
}

// Whether it makes a new tensor each time, which its backward does not read.
bool leaves_its_result(const Statement& statement) {
  constexpr std::string_view kTargets[] = {"operator.add", "operator.sub",    "operator.mul",
                                           "operator.neg", "operator.matmul", "torch.where",
                                           ".sum",         ".clone",          ".to"};
  return std::ranges::find(kTargets, statement.target) != std::end(kTargets);
}

}  // namespace

Memory::Memory(Blocks& blocks, const plan::Graph& graph, const plan::Schedule& steps)
    : blocks_(blocks),
      out_(blocks.out),
      graph_(graph),
      homes_(graph.values.size(), blocks.add_number(0)),
      last_writes_(graph.values.size()) {
  for (Id id = 0; id < homes_.size(); ++id) {
    const plan::Value& value = graph.values[id];
    if (!value.placed) continue;
    homes_[id] = value.location.offset;
    if (homes_[id] < 0) {
      homes_[id] = ~homes_[id];
      continue;
    }
    const auto& pool =
        value.location.base == plan::kArena ? graph.arena_constants : graph.constants;
    const int64_t item = size_of(value.dtype);
    homes_[id] = blocks.add_constants(
        bits_of(std::span(pool).subspan(homes_[id] * item, value.size * item), value.dtype));
  }
  for (Id at = 0; at < steps.size(); ++at) {
    for (const Id lane : steps[at].lanes) {
      for (const plan::Operand& output : graph.outputs_of(graph.tasks[lane]))
        last_writes_[output.data.value] = at;
    }
  }
}

int64_t Memory::pitch(Id value) const { return graph_.values[value].location.pitch; }

int64_t Memory::address(const plan::Place& place) const {
  const int64_t home = homes_[place.value];
  return blocks_.is_number(home) ? home : home + place.offset * pitch(place.value);
}

Shape Memory::addresses(const Places& places) const {
  Shape starts;
  starts.reserve(places.size());
  for (const plan::Place& place : places) starts.push_back(address(place));
  return starts;
}

Shape Memory::positions(const Places& places, std::vector<Id>& values) const {
  std::unordered_map<Id, int64_t> firsts;
  int64_t end = 0;
  Shape starts;
  for (const plan::Place& place : places) {
    const auto [first, is_new] = firsts.try_emplace(place.value, end);
    if (is_new) values.push_back(place.value);
    if (is_new) end += graph_.values[place.value].size;
    starts.push_back(first->second + place.offset);
  }
  return starts;
}

int64_t Memory::total_size(const std::vector<Id>& values) const {
  int64_t total = 0;
  for (const Id value : values) total += graph_.values[value].size;
  return total;
}

bool Memory::share_a_tensor(const std::vector<Id>& values) const {
  const int64_t first = homes_[values[0]];
  return blocks_.is_tensor(first) && pitch(values[0]) == 1 &&
         std::ranges::all_of(values, [&](Id v) { return block_of(homes_[v]) == block_of(first); });
}

Walk Memory::walk(const Frame& frame, Shape starts, const plan::Place& place, int64_t pitch,
                  const std::optional<Term>& shift) const {
  const plan::Pattern& pattern = graph_.pattern(place);
  Shape sizes(pattern.layout->sizes.begin(), pattern.layout->sizes.end());
  Shape strides(pattern.layout->strides.begin(), pattern.layout->strides.end());
  if (!frame.row.empty()) {
    const int64_t stride = strides[0];
    strides = row_major_strides(sizes = frame.row);
    for (int64_t& each : strides) each *= stride;
  }
  Shape shape = frame.lanes;
  shape.insert(shape.end(), sizes.begin(), sizes.end());
  Shape lanes = frame.lanes;
  lanes.resize(shape.size(), 1);
  sizes.insert(sizes.begin(), frame.lanes.size(), 1);
  strides.insert(strides.begin(), frame.lanes.size(), 0);

  Shape table(pattern.table.begin(), pattern.table.end());
  for (int64_t& each : table.empty() ? strides : table) each *= pitch;
  Walk total = Walk::through(shape, {lanes, std::move(starts)}) +
               (table.empty() ? Walk::strided(shape, strides, 0)
                              : Walk::through(shape, {sizes, std::move(table)}));
  if (!shift || !shift->is_constant()) return total;
  Grid moves{shift->shape, shift->bits};
  for (int64_t& each : moves.at) each *= pitch;
  return total + Walk::through(shape, std::move(moves));
}

Term Memory::contents(const std::vector<Id>& values) {
  const plan::Value& first = graph_.values[values[0]];
  std::vector<Term> pieces;
  Split split{0, {}};
  for (auto begin = values.begin(); begin != values.end();) {
    const int64_t size = graph_.values[*begin].size;
    Shape starts;
    for (; begin != values.end() && graph_.values[*begin].size == size; ++begin)
      starts.push_back(homes_[*begin]);
    const Shape shape = {std::ssize(starts), size};
    const Walk rows = Walk::of_rows({shape[0]}, starts, size, pitch(values[0]));
    const Term piece = blocks_.read(rows, first.dtype);
    pieces.push_back(piece.is_number() ? piece.as({1})
                                       : expand(out_, piece, shape).as({numel(shape)}));
    split.ends.push_back((split.ends.empty() ? 0 : split.ends.back()) + numel(shape));
  }
  return plain(out_, pieces.size() == 1 ? pieces[0] : cat(out_, std::move(pieces), split));
}

Term Memory::read(const Frame& frame, const Places& places, const std::optional<Term>& shift) {
  const DType dtype = graph_.values[places[0].value].dtype;
  Shape starts = addresses(places);
  int64_t spacing = pitch(places[0].value);
  if (is_run_time(shift)) {
    std::vector<Id> values;
    const Shape within = positions(places, values);
    if (!share_a_tensor(values)) {
      Term all = expand(out_, contents(values), {total_size(values)});
      if (all.is_constant()) all = {all.shape, dtype, tensor_of(out_, all)};
      const int64_t start = blocks_.add(Numbered::in_order(all));
      blocks_.at(start).tensor.may_change = open_.contains(out_.owner(all.tensor));
      for (size_t lane = 0; lane < starts.size(); ++lane) starts[lane] = start + within[lane];
      spacing = 1;
    }
  }
  return steady(blocks_.read(walk(frame, std::move(starts), places[0], spacing, shift), dtype,
                             run_time(shift)));
}

Term Memory::steady(Term term) {
  const auto open = term.is_constant() ? open_.end() : open_.find(out_.owner(term.tensor));
  if (open != open_.end() && blocks_.at(open->second).last_write >= step_)
    term.tensor = out_.clone(term.tensor);
  return term;
}

Memory::Target Memory::target(const Frame& frame, const Places& places,
                              std::optional<Term> shift) const {
  std::vector<Id> values;
  Walk through = walk(frame, positions(places, values), places[0], 1, shift);
  return {frame, places, std::move(values), std::move(through), std::move(shift)};
}

Walk Memory::walk_at_home(const Target& target) const {
  Walk home = walk(target.frame, addresses(target.places), target.places[0], 1, target.shift);
  home.shape = target.walk.shape;
  return home;
}

void Memory::settle(Id value, int64_t address) {
  homes_[value] = address;
  Id& last = blocks_.at(address).last_write;
  last = std::max(last, last_writes_[value]);
}

// `walk` visits each element of the values once.
void Memory::define(const std::vector<Id>& values, Walk walk, Term term) {
  turn_forward(out_, walk, term);
  const int64_t size = graph_.values[values[0]].size;
  if (term.is_number()) {
    const int64_t home = total_size(values) == std::ssize(values)
                             ? blocks_.add_constants(term.bits)
                             : blocks_.add_number(term.bits[0]);
    for (const Id value : values) settle(value, home);
    return;
  }
  // Values that are the same along a dimension share their elements.
  const bool are_alike =
      std::ranges::all_of(values, [&](Id value) { return graph_.values[value].size == size; });
  Shape shape = walk.shape;
  Shape order = by_falling_stride(shape, walk.strides);
  Shape strides(shape.size());
  int64_t total = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); total *= shape[*dim++]) {
    if (are_alike && walk.strides[*dim] % size == 0) shape[*dim] = term.shape[*dim];
    strides[*dim] = shape[*dim] == 1 ? 0 : total;
  }

  int64_t start = 0;
  if (term.is_constant() && total <= std::max(kLargestStretched, std::ssize(term.bits))) {
    const Shape from = picked(row_major_strides(term.shape), order);
    start = blocks_.add_constants(picked(term.bits, offsets_of(picked(shape, order), from)));
  } else {
    term = expand(out_, term, shape);
    if (term.is_constant()) term = {shape, term.dtype, tensor_of(out_, term)};
    start = blocks_.add({term, strides});
    const Id owner = out_.owner(term.tensor);
    blocks_.at(start).is_unread = shape == walk.shape && std::ranges::is_sorted(order) &&
                                  !term.offsets && owner >= first_statement_ &&
                                  out_.is_own(term.tensor) && leaves_its_result(out_[owner]);
  }
  int64_t position = 0;
  for (const Id value : values) {
    int64_t offset = 0;
    for (const int64_t dim : order)
      offset += position / walk.strides[dim] % walk.shape[dim] * strides[dim];
    settle(value, start + offset);
    position += graph_.values[value].size;
  }
}

void Memory::open(const std::vector<Id>& values) {
  const int64_t total = total_size(values);
  Blocks::Block& block = blocks_.at(homes_[values[0]]);
  const bool may_stay = share_a_tensor(values) && total * kLargestShare >= block.tensor.size();
  if (may_stay && block.tensor.may_change) return;
  Term& own = block.tensor.term;
  if (may_stay && block.is_unread) {
    own.tensor = out_.contiguous(tensor_of(out_, own, squeezed(own.shape)));
  } else {
    Term all = contents(values);
    if (all.is_number()) {
      all.tensor = filled(out_, {total}, scalar_of(all.bits[0], all.dtype), all.dtype);
    } else {
      all.tensor = out_.clone(out_.unshaped(tensor_of(out_, all)));
    }
    int64_t address =
        blocks_.add(Numbered::in_order({out_[all.tensor].shape, all.dtype, all.tensor}));
    for (const Id value : values) {
      settle(value, address);
      address += graph_.values[value].size;
    }
  }
  Numbered& opened = blocks_.at(homes_[values[0]]).tensor;
  opened.may_change = true;
  open_[out_.owner(opened.term.tensor)] = homes_[values[0]];
}

void Memory::write(Write write, Target target, Term values) {
  const std::optional<Term> shift = run_time(target.shift);
  Walk& walk = target.walk;
  if (numel(walk.shape) == 0) return;
  const Writing how{write, static_cast<int>(target.frame.lanes.size())};
  collapse(out_, how, walk, shift, values);
  if (shift || !walk.is_strided() || walk.strides_may_meet() || walk.moving_shape() != walk.shape ||
      numel(walk.shape) != total_size(target.values)) {
    open(target.values);
    return blocks_.write(how, walk_at_home(target), shift, std::move(values));
  }
  if (write != Write::Store) {
    const Term before = steady(blocks_.read(walk_at_home(target), values.dtype));
    if (!before.is(identity_of(write, values.dtype)))
      values = apply(out_, plan::combining_op(write), {before, values}, values.dtype);
  }
  define(target.values, walk, std::move(values));
}

}  // namespace finegrad::exporting
