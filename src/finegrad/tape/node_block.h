// How nodes and roots are placed in the pool. Inline, for the few hot paths.
#pragma once

#include <sys/single_threaded.h>

#include <atomic>

#include "finegrad/tape/node.h"
#include "finegrad/tensor/pool.h"

namespace finegrad {

extern constinit std::atomic<uint64_t> node_clock;

// The newest nodes, by their order. They may be dead.
inline constexpr size_t kLookBack = 128;
extern constinit std::atomic<const void*> recent_nodes[kLookBack];

// A locked add costs as much as a short kernel, and a process with one thread needs none.
inline uint64_t tick() {
  if (__libc_single_threaded == 0) return node_clock.fetch_add(1, std::memory_order_relaxed);
  const uint64_t now = node_clock.load(std::memory_order_relaxed);
  node_clock.store(now + 1, std::memory_order_relaxed);
  return now;
}

inline size_t node_bytes(size_t edges, size_t saved) {
  return sizeof(Node) + edges * sizeof(Edge) + saved * sizeof(Saved);
}

// The caller constructs the edges and saved values, before anything can throw.
[[gnu::always_inline]] inline Node* make_bare_node(const Rule& rule, size_t edges, size_t saved) {
  const uint64_t order = tick();
  auto* node = new (pool::allocate(node_bytes(edges, saved))) Node;
  node->edge_count = static_cast<uint32_t>(edges);
  node->saved_count = static_cast<uint32_t>(saved);
  node->rule = &rule;
  node->order = order;
  std::atomic<const void*>& recent = recent_nodes[order % kLookBack];
  if (const void* older = recent.load(std::memory_order_relaxed)) node->older = older;
  recent.store(node, std::memory_order_relaxed);
  return node;
}

[[gnu::always_inline]] inline Ref<Root> make_root(Ref<Storage> storage, Ref<Node> node,
                                                  int64_t origin) {
  return Ref(new (pool::allocate(sizeof(Root)))
                 Root{.storage = std::move(storage), .node = std::move(node), .origin = origin});
}

}  // namespace finegrad
