#include "finegrad/tape/node.h"

#include "finegrad/tape/modes.h"
#include "finegrad/tape/node_block.h"
#include "finegrad/tensor/observer.h"
#include "finegrad/tensor/storage_block.h"
#include "finegrad/trace/recorder.h"

namespace finegrad {

constinit thread_local Modes modes = {};
constinit std::atomic<uint64_t> node_clock = 0;
constinit std::atomic<const void*> recent_nodes[kLookBack] = {};

uint64_t Node::now() { return tick(); }

Ref<Node> Node::make(const Rule& rule, size_t edges, size_t saved) {
  Node* node = make_bare_node(rule, edges, saved);
  if (recorder != nullptr) node->site = recorder->site();
  for (Edge& edge : node->edges()) new (&edge) Edge;
  for (Saved& slot : node->saved()) new (&slot) Saved;
  Ref made(node);
  if (observer != nullptr) [[unlikely]]
    observer->made(*node);
  return made;
}

// A dead node has no use for its rule, so that field links those that wait to be freed.
[[gnu::flatten]] void Node::destroy(Node* node) noexcept {
  node->rule = nullptr;
  while (node != nullptr) {
    auto* waiting = reinterpret_cast<Node*>(const_cast<Rule*>(node->rule));
    node->prefetch_older();
    for (Edge& edge : node->edges()) {
      Node* operand = edge.node.release();
      if (operand != nullptr && --operand->refs == 0) {
        operand->rule = reinterpret_cast<const Rule*>(std::exchange(waiting, operand));
      }
      edge.~Edge();
    }
    for (Saved& slot : node->saved()) slot.~Saved();
    const size_t bytes = node_bytes(node->edge_count, node->saved_count);
    node->~Node();
    pool::release(node, bytes);
    node = waiting;
  }
}

NodeExtras& Node::extend() {
  if (!extras) extras = std::make_unique<NodeExtras>();
  return *extras;
}

Ref<Root> Root::make(Ref<Storage> storage, Ref<Node> node, int64_t origin) {
  return make_root(std::move(storage), std::move(node), origin);
}

void Root::destroy(Root* root) noexcept {
  if (Storage* storage = root->storage.release(); --storage->refs == 0) destroy_storage(storage);
  Node* node = root->node.release();
  pool::release(root, sizeof(Root));
  if (node != nullptr && --node->refs == 0) Node::destroy(node);
}

}  // namespace finegrad
