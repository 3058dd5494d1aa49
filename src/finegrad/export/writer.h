// Collects statements, knows which of them share memory, and leaves out those that nothing needs.
#pragma once

#include <deque>
#include <unordered_map>

#include "finegrad/export/listing.h"

namespace finegrad::exporting {

int64_t numel(const Shape& shape);

class Writer {
 public:
  // With `raises`, a check that fails raises. Otherwise `verdict` tells.
  explicit Writer(bool raises) : raises_(raises) {}

  uint32_t place = 0;  // of the statements being added

  const Statement& operator[](Id id) const { return statements_[id]; }
  Id size() const { return static_cast<Id>(statements_.size()); }
  bool raises() const { return raises_; }

  Id input(int64_t number, Shape shape, DType dtype, bool contiguous = true);
  Id table(std::vector<std::byte> bytes, Shape shape, DType dtype);
  // A tensor of its own, which may be changed in place.
  Id add(Statement statement);
  Id call(std::string target, Arguments arguments, Shape shape, DType dtype,
          Keywords keywords = {});
  // As `call`, but equal calls share one tensor.
  Id derive(std::string target, Arguments arguments, Shape shape, DType dtype,
            Keywords keywords = {});
  // What may share the memory of `of`, which is the first argument.
  Id view(std::string target, Id of, Arguments arguments, Shape shape,
          std::optional<DType> dtype = {});
  // One of the tensors that a Routine or an Attach gives.
  Id item(Id of, int64_t number, Shape shape, DType dtype);
  // A method that changes `of` in place.
  void change(std::string target, Id of, Arguments arguments);
  void check(Id truth, std::string message);
  // Makes a statement stay though nothing reads it.
  void keep(Id id) { facts_[id].is_kept = true; }

  Id reshape(Id of, const Shape& shape);
  Id permute(Id of, Shape order);
  Id subscript(Id of, Arguments indices, Shape shape);
  // An empty slice.
  Id none_of(Id of) {
    return subscript(reshape(of, {numel(statements_[of].shape)}), {Slice{.stop = 0}}, {0});
  }
  Id contiguous(Id of);
  Id detach(Id of) { return view(".detach", of, {}, statements_[of].shape); }
  Id clone(Id of);
  // `of` as it was before any reshaping.
  Id unshaped(Id of) const;

  // The statement that made the memory which `id` may share.
  Id owner(Id id) const { return facts_[id].owner; }
  // Whether it is all of a tensor that the listing has made, each element once.
  bool is_own(Id id) const { return facts_[id].is_own; }
  // Whether it has now the values that it had when statement `when` was added.
  bool is_same_since(Id id, Id when) const {
    const Id change = facts_[owner(id)].last_change;
    return change == kNoId || change < when;
  }
  // Whether its values may come from an input that `differentiate` was given.
  bool has_history(Id id) const { return facts_[owner(id)].has_history; }
  void differentiate(Id input) { facts_[input].has_history = true; }
  bool may_be_strided(Id id) const { return facts_[id].may_be_strided; }

  // Whether all checks held; None if there were none.
  Argument verdict();
  Listing finish(Arguments results) &&;

 private:
  struct Facts {
    Id owner;
    bool is_own = true;
    bool may_be_strided = false;
    bool has_history = false;  // of an owner
    bool is_kept = false;
    bool changes = false;    // its owner
    Id last_change = kNoId;  // of an owner
  };

  std::string key_of(const Statement& statement) const;
  Id add_once(Statement statement);
  std::vector<bool> find_needed(Arguments& results);

  bool raises_;
  std::deque<Statement> statements_;
  std::vector<Facts> facts_;
  std::unordered_map<std::string, Id> known_;
  Arguments truths_;
};

}  // namespace finegrad::exporting
