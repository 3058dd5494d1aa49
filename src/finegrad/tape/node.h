// The tape: one node for each value that needs a gradient, and one for each write to such a value.
//
// A view is not a node. An edge names a node and the part of that node's gradient that an operand
// covers, so backward costs the elements touched. Nodes are flat pooled records, with their edges
// and saved values inline; they are counted, and freed without recursion.
#pragma once

#include <memory>
#include <span>

#include "finegrad/kernels/op.h"
#include "finegrad/tape/lineage.h"
#include "finegrad/tensor/view.h"

namespace finegrad {

class Backward;
struct Node;

struct Edge {
  Ref<Node> node;  // null if the operand needs no gradient
  Layout layout;
  int64_t offset = 0;
  Lineage lineage = {};
};

// Values that a node's backward reads, listed on their storage so that a write can copy them first.
struct Saved {
  Ref<Storage> storage;
  Layout layout;
  int64_t offset = 0;
  Saved* next = nullptr;
  Saved** link = nullptr;  // the pointer to this in the list

  Saved() = default;
  Saved(const Saved&) = delete;
  Saved& operator=(const Saved&) = delete;
  ~Saved() { clear(); }

  View view() const { return {storage.get(), layout.get(), offset}; }

  // The slot is empty before.
  void hold(Storage* values, const Layout& at, int64_t from) {
    storage = Ref(values);
    layout = at;
    offset = from;
    next = values->readers;
    link = &values->readers;
    if (next != nullptr) next->link = &next;
    values->readers = this;
  }
  void clear() {
    if (!storage) return;
    *link = next;
    if (next != nullptr) next->link = link;
    storage = {};
  }
};

// What a kind of node does in the reverse sweep.
struct Rule {
  std::string_view name;
  void (*backward)(Backward&);  // null for a leaf
};

// What a leaf or a custom function keeps beyond edges and saved values.
struct Payload {
  virtual ~Payload() = default;
};

struct Hooks;

struct NodeExtras {
  std::shared_ptr<Payload> payload;
  std::shared_ptr<Hooks> hooks;
};

struct Node {
  uint32_t refs = 0;
  uint32_t scratch = 0;  // its position in the last traversal that met it
  uint32_t edge_count = 0;
  uint32_t saved_count = 0;
  uint32_t site = 0;  // where in the user's code, while tracing
  DType dtype = DType::Float32;
  uint8_t code = 0;          // an Op or a Write, as the rule reads it
  uint8_t reads = 0;         // which of an elementwise op's operands and result are saved
  bool released = false;     // a sweep has freed its saved values
  const void* older = this;  // where a node was made a few before it; only ever prefetched
  uint64_t order = 0;        // later nodes have larger numbers
  const Rule* rule = nullptr;
  int64_t size = 0;  // elements in its gradient
  Layout layout;     // with `offset`, the part of that gradient which this node produced
  int64_t offset = 0;
  std::unique_ptr<NodeExtras> extras;

  static Ref<Node> make(const Rule& rule, size_t edges, size_t saved);
  static void destroy(Node* node) noexcept;
  // A number above that of every node so far, and below that of every later one.
  static uint64_t now();

  std::span<Edge> edges() { return {reinterpret_cast<Edge*>(this + 1), edge_count}; }
  std::span<Saved> saved() {
    return {reinterpret_cast<Saved*>(edges().data() + edge_count), saved_count};
  }
  // A walk from the newest node to the oldest would otherwise wait for memory at each one.
  void prefetch_older() const {
    for (int line = 0; line < 3; ++line)
      __builtin_prefetch(static_cast<const char*>(older) + 64 * ptrdiff_t{line});
  }
  Payload* payload() const { return extras ? extras->payload.get() : nullptr; }
  NodeExtras& extend();
  bool is_leaf() const { return rule->backward == nullptr; }
  // A leaf that is not a stand-in for a host's computed tensor may not be written.
  bool is_read_only() const { return is_leaf() && code != 0; }
};

// What a tensor and its views share: their memory, and the node of their current values.
struct Root {
  enum class Kind : uint8_t {
    Ordinary,
    Unversioned,  // PyTorch's `.data`: a write changes what earlier ops saved
    NoGradView,   // a view taken without gradients, of a tensor that has them
  };

  uint32_t refs = 0;
  Kind kind = Kind::Ordinary;
  Ref<Storage> storage;
  Ref<Node> node;      // null if it needs no gradient
  int64_t origin = 0;  // a storage offset plus this is the offset in the node's gradient

  static Ref<Root> make(Ref<Storage> storage, Ref<Node> node = {}, int64_t origin = 0);
  static void destroy(Root* root) noexcept;
};

}  // namespace finegrad
