// The torch tensors that a call has taken in, and what it has written to them.
#pragma once

#include <list>
#include <unordered_map>

#include "native/call/mirrors.h"
#include "native/call/pytorch.h"

namespace finegrad::python {

// A leaf of the tape that stands for a torch tensor.
struct Source : Leaf {
  // Null once its history may have changed. Holding a computed tensor for longer would also close a
  // cycle if the caller updates it in place from the call's result.
  nb::object real;
  // Of a computed tensor: one that leads to the history it had when it was imported.
  nb::object snapshot;

  nb::handle input() const { return real ? real : snapshot; }
};

// Null for a leaf that no torch tensor stands behind.
inline Source* source_of(const Node* leaf) { return dynamic_cast<Source*>(as_leaf(leaf)); }

class Imports;
class Placement;
struct Import;

// Keeps a torch tensor's memory alive, and tells its call or PyTorch of writes.
struct Loan : Mirrored {
  nb::object alias;          // shares the tensor's memory and version counter, but not its history
  Import* import = nullptr;  // null once the call has let go of it

  // For a tensor on a device: its elements on the host, once they have been fetched, and whether
  // those have been written since.
  nb::object copy;
  bool is_newer = false;

  explicit Loan(nb::object tensor) : alias(std::move(tensor)) { is_on_host = true; }
  void before_write(Root& root, bool recorded) override;
  void after_write(Root& root, bool recorded) override;
};

struct Import {
  Imports* owner = nullptr;
  nb::object real;
  Memory memory;
  int64_t version = 0;
  Ref<Storage> storage;  // the lent memory
  Tensor value;          // on a mirror, if it requires a gradient and its elements overlap
  nb::object object;     // the native one
  std::shared_ptr<Source> source;

  bool written = false;
  bool versioned = false;   // a write was one that PyTorch counts
  bool recorded = false;    // `real` is owed the history of `value`
  bool is_renewed = false;  // as a view, it has the history that follows a write

  std::vector<Import*> overlapping;  // complete once it is written
  Import* base = nullptr;            // the import whose history it shares, as a view does

  Loan& loan() const { return static_cast<Loan&>(*storage->lender); }
  bool is_copy() const { return &value.storage() != storage.get(); }
};

class Imports {
 public:
  Imports() = default;
  Imports(const Imports&) = delete;
  Imports& operator=(const Imports&) = delete;
  ~Imports() { clear(); }

  Import* find(PyObject* real) const {
    const auto found = by_identity_.find(real);
    return found == by_identity_.end() ? nullptr : found->second;
  }
  // Null if finegrad cannot hold it.
  Import* add(PyObject* real);
  void clear();

  std::list<Import>& all() { return all_; }
  bool any_written() const { return any_written_; }

  bool any_recorded() const { return any_written_ && std::ranges::any_of(all_, &Import::recorded); }

  void before_write(Import& target);
  void after_write(Import& target, const Root& root, bool recorded);

  // See native/cuda/placement.h. It is null while every tensor is on the CPU.
  std::shared_ptr<Placement> placement;
  bool stays_on_host = false;
  bool defers_fetching = false;  // until a body or a plan on the host starts
  nb::handle expected;           // for `finegrad._call.transfers.HostCopies`

 private:
  void share_history(Import& written);

  std::list<Import> all_;
  std::unordered_map<PyObject*, Import*> by_identity_;
  bool any_written_ = false;
  bool sharing_ = false;
};

// The import that lends `storage` to a running call, or null.
inline Import* import_of(const Storage& storage) {
  const auto* loan = dynamic_cast<const Loan*>(storage.lender.get());
  return loan == nullptr ? nullptr : loan->import;
}

}  // namespace finegrad::python
