#include "finegrad/export/blocks.h"

#include <map>
#include <numeric>

#include "finegrad/plan/lowering.h"

namespace finegrad::exporting {
namespace {

// A slice costs less than picking its rows, unless it has this many times more, and then some.
constexpr int64_t kSpareRows = 4;
constexpr int64_t kFreeElements = 2048;

}  // namespace

int64_t Blocks::add(Numbered tensor) {
  blocks_.push_back({std::move(tensor)});
  return start_of(static_cast<Id>(blocks_.size() - 1));
}

int64_t Blocks::add_constants(const Shape& bits) {
  constants_.insert(constants_.end(), bits.begin(), bits.end());
  return std::ssize(constants_) - std::ssize(bits);
}

int64_t Blocks::add_number(int64_t bits) {
  const auto [entry, is_new] = numbers_.try_emplace(bits);
  if (is_new) entry->second = add({Term::constant({{}, {bits}}, DType::Int64), {}});
  return entry->second;
}

int64_t Blocks::adopt(const Blocks& other, int64_t address, int64_t size,
                      const std::function<Id(Id)>& pass) {
  if (other.is_number(address)) return add_number(other.term_at(address).bits[0]);
  if (!other.is_tensor(address)) {
    const auto first = other.constants_.begin() + address;
    return add_constants(Shape(first, first + size));
  }
  const auto [entry, is_new] = adopted_.try_emplace(block_of(address));
  if (is_new) {
    Numbered tensor = other.blocks_[block_of(address)].tensor;
    tensor.term.tensor = pass(tensor.term.tensor);
    tensor.may_change = false;
    entry->second = add(std::move(tensor));
  }
  return entry->second + offset_of(address);
}

void Blocks::suggest(Nesting& lanes, const Shape& addresses) const {
  if (addresses.size() < 2 || addresses[1] <= addresses[0]) return;
  const int64_t step = addresses[1] - addresses[0];
  for (const int64_t stride : blocks_[block_of(addresses[0])].tensor.strides) {
    const int64_t length = stride / step;
    if (length > 0 && length < std::ssize(addresses) &&
        addresses[length] - addresses[0] == stride && offset_of(addresses[0]) % stride < step) {
      lanes.nest(length);
    }
  }
}

Term Blocks::read(const Walk& walk, DType dtype, const std::optional<Term>& shift) {
  if (numel(walk.shape) == 0) return Term::constant({walk.shape, {}}, dtype);
  if (!walk.is_in_one_block()) {
    const std::optional<Split> split = split_by_block(walk);
    return split ? read_pieces(walk, dtype, *split) : read_scattered(walk, dtype);
  }
  const int64_t first = walk.rest.at[0];
  if (is_number(first)) return Term::constant({Shape(walk.rank(), 1), term_at(first).bits}, dtype);
  if (!is_tensor(first)) {
    const Grid addresses = walk.addresses();
    return Term::constant(Grid{addresses.shape, picked(constants_, addresses.at)}.collapsed(),
                          dtype);
  }
  Block& block = at(first);
  block.is_unread = false;
  if (!shift && walk.is_strided()) return view(out, block.tensor, walk);
  const std::optional<Split> split = shift ? std::nullopt : split_into_runs(walk);
  return split ? read_pieces(walk, dtype, *split) : gather(out, block.tensor, walk, shift);
}

Id Blocks::read_out(int64_t address, const Shape& shape, DType dtype) {
  const Term term = read(Walk::strided(shape, row_major_strides(shape), address), dtype);
  const Id tensor = tensor_of(out, expand(out, plain(out, term), shape));
  if (!out.is_own(tensor) || !given_out_.insert(out.owner(tensor)).second) return out.clone(tensor);
  return out.may_be_strided(tensor) ? out.contiguous(tensor) : tensor;
}

Term Blocks::read_pieces(const Walk& walk, DType dtype, const Split& split) {
  std::vector<Term> pieces;
  int64_t begin = 0;
  for (const int64_t end : split.ends)
    pieces.push_back(read(walk.slice(split.dim, std::exchange(begin, end), end), dtype));
  return cat(out, std::move(pieces), split);
}

// These addresses in one block, in order, and any others that make them a slice.
Shape Blocks::rows_to_read(Shape rows, int64_t reach) const {
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  if (!is_tensor(rows[0])) return rows;
  const int64_t length = reach + 1;
  int64_t step = 0;
  for (const int64_t row : rows) step = std::gcd(step, row - rows[0]);
  const auto slice = [&](int64_t first, int64_t count, int64_t gap) {
    Shape all = offsets_of({count}, {gap});
    for (int64_t& row : all) row += first;
    return all;
  };
  const int64_t most = kSpareRows * std::ssize(rows) + kFreeElements / length;
  const int64_t offset = offset_of(rows[0]);
  if (const int64_t count = numel(term_at(rows[0]).shape) / length;
      count <= most && std::gcd(step, offset) % length == 0)
    return slice(rows[0] - offset, count, length);
  const int64_t count = step == 0 ? 1 : (rows.back() - rows[0]) / step + 1;
  return count <= most ? slice(rows[0], count, step) : rows;
}

// Joins the rows that each block has, and picks from those.
Term Blocks::read_scattered(const Walk& walk, DType dtype) {
  Shape order(walk.rank());
  std::iota(order.begin(), order.end(), 0);
  const auto strided = std::stable_partition(
      order.begin(), order.end(), [&](int64_t dim) { return walk.varies(static_cast<int>(dim)); });
  Shape shape = picked(walk.shape, Shape(strided, order.end()));
  Shape strides = picked(walk.strides, Shape(strided, order.end()));
  shape.insert(shape.begin(), 0);
  strides.insert(strides.begin(), 0);

  std::map<Id, Shape> by_block;
  for (const int64_t address : walk.rest.at) by_block[block_of(address)].push_back(address);
  Shape joined;
  Split split{0, {}};
  std::vector<Term> pieces;
  for (const auto& entry : by_block) {
    Grid rows{Shape(shape.size(), 1), rows_to_read(entry.second, walk.reach())};
    shape[0] = rows.shape[0] = std::ssize(rows.at);
    joined.insert(joined.end(), rows.at.begin(), rows.at.end());
    split.ends.push_back(std::ssize(joined));
    pieces.push_back(read(Walk::through(shape, rows) + Walk::strided(shape, strides, 0), dtype));
  }
  Shape index;
  for (const int64_t address : walk.rest.at)
    index.push_back(std::ranges::lower_bound(joined, address) - joined.begin());
  Term rows = index_select(out, cat(out, std::move(pieces), split), 0,
                           Term::constant({{std::ssize(index)}, index}, DType::Int64));
  Shape sizes = picked(walk.shape, Shape(order.begin(), strided));
  sizes.insert(sizes.end(), rows.shape.begin() + 1, rows.shape.end());
  return permute(out, rows.as(sizes), inverse(order));
}

void collapse(Writer& out, Writing how, Walk& walk, const std::optional<Term>& shift,
              Term& values) {
  const bool stores = how.write == Write::Store;
  Shape kept = walk.moving_shape();
  for (int dim = 0; dim < walk.rank(); ++dim) {
    if ((shift && shift->shape[dim] != 1) || (stores && dim >= how.lanes))
      kept[dim] = walk.shape[dim];
    if (stores && kept[dim] != walk.shape[dim])
      values = narrow(out, values, dim, walk.shape[dim] - 1, walk.shape[dim]);
  }
  if (!stores) values = reduce(out, how.write, values, walk.shape, kept);
  walk.shape = kept;
}

void turn_forward(Writer& out, Walk& walk, Term& values) {
  values = flip(out, values, walk.strides);
  for (int dim = 0; dim < walk.rank(); ++dim) {
    if (walk.strides[dim] >= 0) continue;
    walk.rest.at[0] += (walk.shape[dim] - 1) * walk.strides[dim];
    walk.strides[dim] = -walk.strides[dim];
  }
}

void Blocks::write(Writing how, Walk walk, const std::optional<Term>& shift, Term values) {
  collapse(out, how, walk, shift, values);
  values = plain(out, values);
  const bool is_apart =
      !shift && !walk.strides_may_meet() && (how.write != Write::Store || !meets_itself(walk));
  if (is_apart && walk.is_strided()) return write_strided(how.write, walk, values);
  const std::optional<Split> split = is_apart ? split_into_runs(walk) : std::nullopt;
  if (!split) return scatter(out, how, at(walk.rest.at[0]).tensor, walk, shift, values);
  int64_t begin = 0;
  for (const int64_t end : split->ends) {
    write(how, walk.slice(split->dim, begin, end), {}, narrow(out, values, split->dim, begin, end));
    begin = end;
  }
}

void Blocks::write_strided(Write write, Walk walk, Term values) {
  turn_forward(out, walk, values);
  Term part = view(out, at(walk.rest.at[0]).tensor, walk);
  const Id target = tensor_of(out, part, squeezed(part.shape));
  if (write > Write::Sum) {
    part.tensor = out.clone(target);
    values = apply(out, plan::combining_op(write), {part, values}, part.dtype);
  }
  const bool adds = write == Write::Add || write == Write::Sum;
  const char* method = adds ? ".add_" : values.is_number() ? ".fill_" : ".copy_";
  out.change(method, target, Arguments(1, operand_of(out, values, walk.shape)));
}

}  // namespace finegrad::exporting
