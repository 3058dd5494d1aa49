#include "finegrad/export/writer.h"

#include <functional>
#include <map>
#include <numeric>
#include <sstream>

namespace finegrad::exporting {
namespace {

constexpr std::string_view kSubscript = "operator.getitem";
// The backward of `x[i]` fills a gradient the size of `x`, and that of `unbind` does so once.
constexpr int64_t kFewRows = 4;
constexpr int64_t kRowsPerUse = 8;

using Visitor = std::function<void(Id&)>;

void for_each_name(Arguments& arguments, const Visitor& visit) {
  for (Argument& argument : arguments) {
    if (auto* name = std::get_if<Name>(&argument.value)) visit(name->id);
    if (auto* items = std::get_if<Arguments>(&argument.value)) for_each_name(*items, visit);
  }
}

Id subject(const Statement& statement) { return std::get<Name>(statement.arguments[0].value).id; }

void spell(std::ostream& out, const Argument& argument) {
  out << ' ' << argument.value.index() << ':';
  if (const auto* name = std::get_if<Name>(&argument.value)) out << name->id;
  if (const auto* global = std::get_if<Global>(&argument.value)) out << global->path;
  if (const auto* text = std::get_if<std::string>(&argument.value)) out << *text;
  if (const auto* number = std::get_if<Scalar>(&argument.value))
    out << number->as<int64_t>() << ',' << std::hexfloat << number->as<double>();
  if (const auto* slice = std::get_if<Slice>(&argument.value)) {
    out << slice->start.value_or(0) << ',' << slice->stop.value_or(-1) << ','
        << slice->step.value_or(1);
  }
  if (const auto* items = std::get_if<Arguments>(&argument.value)) {
    for (const Argument& item : *items) spell(out, item);
    out << ')';
  }
}

bool is_whole(const Argument& index) {
  const auto* slice = std::get_if<Slice>(&index.value);
  return slice != nullptr && !slice->start && !slice->stop && !slice->step;
}

// Those of a subscript, less any at the end that take everything.
Argument as_subscript(Arguments indices) {
  while (!indices.empty() && is_whole(indices.back())) indices.pop_back();
  return indices.size() == 1 ? indices[0] : Argument(std::move(indices));
}

// `x[:, :, i, ...]`, and the indices that are left for that row.
struct Row {
  int64_t dim;
  Argument index;
  Arguments rest;
};

std::optional<Row> as_row(const Statement& statement) {
  if (statement.target != kSubscript) return {};
  const auto* tuple = std::get_if<Arguments>(&statement.arguments[1].value);
  Arguments indices = tuple != nullptr ? *tuple : Arguments(1, statement.arguments[1]);
  const auto first = std::ranges::find_if_not(indices, is_whole);
  if (first == indices.end() || !std::holds_alternative<Scalar>(first->value)) return {};
  Row row{first - indices.begin(), *first, {}};
  if (first + 1 == indices.end()) return row;
  indices.erase(first);
  row.rest = std::move(indices);
  return row;
}

}  // namespace

int64_t numel(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

Id Writer::add(Statement statement) {
  const auto id = static_cast<Id>(statements_.size());
  Facts facts{id};
  for_each_name(statement.arguments, [&](const Id& read) {
    facts.may_be_strided |= may_be_strided(read);
    facts.has_history |= has_history(read);
  });
  facts.has_history &= is_floating(statement.dtype) || statement.kind == Statement::Kind::Routine;
  facts.may_be_strided &= statement.target != "operator.matmul";
  statement.place = place;
  statements_.push_back(std::move(statement));
  facts_.push_back(facts);
  return id;
}

// What reads a tensor before a change to it differs from what reads it afterwards.
std::string Writer::key_of(const Statement& statement) const {
  std::ostringstream key;
  key << statement.target;
  Arguments all = statement.arguments;
  for (const auto& keyword : statement.keywords) all.push_back(keyword.second);
  for_each_name(all, [&](const Id& read) { key << ' ' << facts_[owner(read)].last_change; });
  spell(key, Arguments{all, statement.shape, statement.dtype});
  key.write(reinterpret_cast<const char*>(statement.bytes.data()), std::ssize(statement.bytes));
  return key.str();
}

Id Writer::add_once(Statement statement) {
  const auto [entry, is_new] = known_.try_emplace(key_of(statement), statements_.size());
  if (is_new) add(std::move(statement));
  return entry->second;
}

Id Writer::input(int64_t number, Shape shape, DType dtype, bool contiguous) {
  const Id id = add({.kind = Statement::Kind::Input,
                     .shape = std::move(shape),
                     .dtype = dtype,
                     .number = number});
  facts_[id].is_own = false;
  facts_[id].may_be_strided = !contiguous;
  return id;
}

Id Writer::table(std::vector<std::byte> bytes, Shape shape, DType dtype) {
  const Id id = add_once({.kind = Statement::Kind::Table,
                          .shape = std::move(shape),
                          .dtype = dtype,
                          .bytes = std::move(bytes)});
  facts_[id].is_own = false;
  return id;
}

Id Writer::call(std::string target, Arguments arguments, Shape shape, DType dtype,
                Keywords keywords) {
  return add({Statement::Kind::Call, std::move(target), std::move(arguments), std::move(keywords),
              std::move(shape), dtype});
}

Id Writer::derive(std::string target, Arguments arguments, Shape shape, DType dtype,
                  Keywords keywords) {
  return add_once({Statement::Kind::Call, std::move(target), std::move(arguments),
                   std::move(keywords), std::move(shape), dtype});
}

Id Writer::view(std::string target, Id of, Arguments arguments, Shape shape,
                std::optional<DType> dtype) {
  const bool keeps_order = target == ".reshape" || target == ".detach";
  const bool is_all = keeps_order || target == ".permute" || target == ".contiguous";
  const bool is_strided = keeps_order ? may_be_strided(of) : target != ".contiguous";
  arguments.insert(arguments.begin(), Name{of});
  const Id id = derive(std::move(target), std::move(arguments), std::move(shape),
                       dtype.value_or(statements_[of].dtype));
  facts_[id].owner = owner(of);
  facts_[id].is_own = is_all && is_own(of);
  facts_[id].may_be_strided = is_strided;
  return id;
}

Id Writer::item(Id of, int64_t number, Shape shape, DType dtype) {
  const Id id = call(std::string(kSubscript), {Name{of}, number}, std::move(shape), dtype);
  facts_[id].may_be_strided = statements_[of].kind == Statement::Kind::Routine;
  return id;
}

void Writer::change(std::string target, Id of, Arguments arguments) {
  arguments.insert(arguments.begin(), Name{of});
  const Id id = call(std::move(target), std::move(arguments), {}, statements_[of].dtype);
  facts_[owner(of)].has_history = has_history(id);
  facts_[id].owner = owner(of);
  facts_[id].changes = true;
  facts_[id].is_kept = statements_[owner(of)].kind == Statement::Kind::Input;
  facts_[owner(of)].last_change = id;
}

void Writer::check(Id truth, std::string message) {
  if (!statements_[truth].shape.empty()) truth = call(".all", {Name{truth}}, {}, DType::Bool);
  if (raises_) {
    keep(add({Statement::Kind::Check, std::move(message), {Name{truth}}}));
  } else {
    truths_.emplace_back(Name{truth});
  }
}

Argument Writer::verdict() {
  if (truths_.size() < 2) return truths_.empty() ? Argument() : truths_[0];
  const Id all = call("torch.stack", Arguments(1, truths_), {std::ssize(truths_)}, DType::Bool);
  return Name{call(".all", {Name{all}}, {}, DType::Bool)};
}

Id Writer::unshaped(Id of) const {
  return statements_[of].target == ".reshape" ? subject(statements_[of]) : of;
}

Id Writer::reshape(Id of, const Shape& shape) {
  if (statements_[of].shape == shape) return of;
  of = unshaped(of);
  if (statements_[of].shape == shape) return of;
  Arguments sizes(shape.begin(), shape.end());
  if (sizes.empty()) sizes.emplace_back(shape);
  return view(".reshape", of, std::move(sizes), shape);
}

Id Writer::permute(Id of, Shape order) {
  if (const Statement& earlier = statements_[of]; earlier.target == ".permute") {
    for (int64_t& dim : order)
      dim = std::get<Scalar>(earlier.arguments[dim + 1].value).as<int64_t>();
    of = subject(earlier);
  }
  if (std::ranges::is_sorted(order)) return of;
  Shape shape;
  for (const int64_t dim : order) shape.push_back(statements_[of].shape[dim]);
  return view(".permute", of, Arguments(order.begin(), order.end()), std::move(shape));
}

Id Writer::subscript(Id of, Arguments indices, Shape shape) {
  if (shape == statements_[of].shape) return of;
  Arguments one(1, as_subscript(std::move(indices)));
  return view(std::string(kSubscript), of, std::move(one), std::move(shape));
}

Id Writer::contiguous(Id of) { return view(".contiguous", of, {}, statements_[of].shape); }

Id Writer::clone(Id of) {
  const Id id = call(".clone", {Name{of}}, statements_[of].shape, statements_[of].dtype,
                     {{"memory_format", Global{"torch.contiguous_format"}}});
  facts_[id].may_be_strided = false;
  return id;
}

std::vector<bool> Writer::find_needed(Arguments& results) {
  std::vector<bool> needed(statements_.size());
  std::vector<bool> is_read(statements_.size());  // of owners
  const Visitor need = [&](const Id& id) { needed[id] = is_read[owner(id)] = true; };
  for_each_name(results, need);
  for (Id id = static_cast<Id>(statements_.size()); id-- > 0;) {
    if (facts_[id].is_kept || (facts_[id].changes && is_read[owner(id)])) needed[id] = true;
    if (needed[id]) for_each_name(statements_[id].arguments, need);
  }
  return needed;
}

Listing Writer::finish(Arguments results) && {
  const std::vector<bool> needed = find_needed(results);
  // PyTorch forbids changing a tensor that has been unbound.
  const auto row_at = [&](Id id) {
    const bool may_unbind = needed[id] && is_same_since(id, id) && owner(id) != id;
    return may_unbind ? as_row(statements_[id]) : std::nullopt;
  };
  struct Rows {
    int64_t uses = 0;
    Id unbound = kNoId;
  };
  std::map<std::pair<Id, int64_t>, Rows> rows;
  for (Id id = 0; id < statements_.size(); ++id) {
    if (const std::optional<Row> row = row_at(id))
      ++rows[{subject(statements_[id]), row->dim}].uses;
  }

  Listing listing;
  std::vector<Id> numbers(statements_.size(), kNoId);
  const Visitor renumber = [&](Id& id) { id = numbers[id]; };
  const auto append = [&](Statement statement) {
    listing.statements.push_back(std::move(statement));
    return static_cast<Id>(listing.statements.size() - 1);
  };
  for (Id id = 0; id < statements_.size(); ++id) {
    if (!needed[id]) continue;
    Statement& statement = statements_[id];
    const std::optional<Row> row = row_at(id);
    Rows* all = row ? &rows[{subject(statement), row->dim}] : nullptr;
    for_each_name(statement.arguments, renumber);
    if (all != nullptr && all->uses >= kFewRows &&
        all->uses * kRowsPerUse >= listing.statements[subject(statement)].shape[row->dim]) {
      if (all->unbound == kNoId) {
        all->unbound = append({.target = ".unbind",
                               .arguments = {statement.arguments[0], row->dim},
                               .place = statement.place});
      }
      statement.arguments = {Name{all->unbound}, row->index};
      if (!row->rest.empty())
        statement.arguments = {Name{append(statement)}, as_subscript(row->rest)};
    }
    numbers[id] = append(std::move(statement));
  }
  for_each_name(results, renumber);
  listing.results = std::move(results);
  return listing;
}

}  // namespace finegrad::exporting
