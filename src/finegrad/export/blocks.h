// The tensors and constants of a listing as one space of addresses, to read and write by walks.
#pragma once

#include <deque>
#include <functional>
#include <unordered_set>

#include "finegrad/export/picks.h"

namespace finegrad::exporting {

class Blocks {
 public:
  struct Block {
    Numbered tensor;         // or one number, which is at every address
    bool is_unread = false;  // and new, so that it could be changed in place
    Id last_write = 0;       // the last step that writes to a value in it
  };

  explicit Blocks(Writer& writer) : out(writer), blocks_(1) {}

  Writer& out;

  // Each gives the address of the first element.
  int64_t add(Numbered tensor);
  int64_t add_constants(const Shape& bits);
  int64_t add_number(int64_t bits);
  // `size` elements of another listing's blocks. `pass` makes a tensor of that one known here.
  int64_t adopt(const Blocks& other, int64_t address, int64_t size,
                const std::function<Id(Id)>& pass);

  Block& at(int64_t address) { return blocks_[block_of(address)]; }
  bool is_number(int64_t address) const { return term_at(address).is_number(); }
  bool is_tensor(int64_t address) const { return !term_at(address).is_constant(); }

  // Gives lanes at these addresses the dimensions of their tensor, so that it needs no reshaping.
  void suggest(Nesting& lanes, const Shape& addresses) const;

  // What a walk visits, which may be a view. With a shift, the walk is in one tensor.
  Term read(const Walk& walk, DType dtype, const std::optional<Term>& shift = {});
  // A contiguous tensor for the caller, which shares its memory with no other that this gives.
  Id read_out(int64_t address, const Shape& shape, DType dtype);
  // Changes a block whose tensor is contiguous and numbered in order.
  void write(Writing how, Walk walk, const std::optional<Term>& shift, Term values);

 private:
  const Term& term_at(int64_t address) const { return blocks_[block_of(address)].tensor.term; }
  Term read_pieces(const Walk& walk, DType dtype, const Split& split);
  Term read_scattered(const Walk& walk, DType dtype);
  Shape rows_to_read(Shape rows, int64_t reach) const;
  void write_strided(Write write, Walk walk, Term values);

  std::deque<Block> blocks_;
  Shape constants_;  // block 0
  std::unordered_map<int64_t, int64_t> numbers_;
  std::unordered_map<Id, int64_t> adopted_;
  std::unordered_set<Id> given_out_;
};

// Combines the values along each dimension in which a write stays in one place, and drops that
// dimension from the walk. Stores within a lane are left.
void collapse(Writer& out, Writing how, Walk& walk, const std::optional<Term>& shift, Term& values);

// Reverses a walk and its values wherever a stride is negative.
void turn_forward(Writer& out, Walk& walk, Term& values);

}  // namespace finegrad::exporting
