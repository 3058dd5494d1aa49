// The source for any PyTorch program. PyTorch's dispatcher hands it each op after autograd has
// seen it, and its saved-tensor hooks hand it what autograd keeps. The GIL guards it.
#pragma once

#include <thread>

#include "native/track/call_source.h"
#include "native/track/frames.h"
#include "native/track/holders.h"
#include "native/track/nodes.h"
#include "native/track/operators.h"
#include "native/track/running_node.h"
#include "native/track/storages.h"

namespace finegrad::python {

// In this scope the tracker's own calls of PyTorch reach no `__torch_function__`. None of them is
// an op that the tracker would see.
class Unwatched {
 public:
  Unwatched();
  Unwatched(const Unwatched&) = delete;
  Unwatched& operator=(const Unwatched&) = delete;
  ~Unwatched();

 private:
  nb::object disabled_;
};

class Tracker {
 public:
  explicit Tracker(int64_t max_events);
  Tracker(const Tracker&) = delete;
  Tracker& operator=(const Tracker&) = delete;
  ~Tracker() { stop(); }

  // The one that is recording, or null.
  static Tracker* current();
  // `entry` and `discover` are as for `Frames`. `clock` times ops on devices:
  // `finegrad._track.cuda`.
  void start(nb::handle entry, nb::handle discover, nb::handle clock);
  void stop();

  // Runs an op and logs it. Needs an `Unwatched`.
  nb::object run(const Operator& op, const Arguments& arguments);
  // Logs that the newest node keeps `tensor`. Needs an `Unwatched`.
  void save(nb::handle tensor, bool is_hooked, std::vector<track::Id>& saves);
  // These are set while this thread is in a saved-tensor hook of the user's. The ops of a pack hook
  // come between a node and its op, and what an unpack hook makes is no gradient.
  bool& is_packing() { return thread().is_packing; }
  bool& is_unpacking() { return thread().is_unpacking; }

  const std::shared_ptr<track::Log> shared_log;
  track::Log& log = *shared_log;
  CallSource calls{shared_log, *this};
  Storages storages;
  Frames frames;
  Holders holders{log};
  // When the tracker last finished work of its own, which no op should be charged with.
  int64_t idle_since = 0;
  // Unique in the process, since a graph may outlive its tracker.
  const uint64_t number;

 private:
  struct Operands;
  struct Thread {
    Nodes::Thread nodes;
    bool is_packing = false, is_unpacking = false;
  };

  Thread& thread() { return threads_[std::this_thread::get_id()]; }
  // Fills in all but the times and the size, and gives the kind of the op's results.
  track::Kind place(track::OpEvent& event);
  void place_in_node(nb::handle node, track::OpEvent& event);
  track::Text name_of(nb::handle node);
  void scan_arguments(const Operator& op, const Arguments& arguments, track::Kind older,
                      Operands& operands);
  void scan_results(const Operator& op, nb::handle results, track::Kind kind, Operands& operands);

  nb::object clock_;
  Nodes nodes_;
  std::unordered_map<const PyTypeObject*, track::Text> node_names_;
  std::unordered_map<std::thread::id, Thread> threads_;
};

void bind_saves(nb::module_& module);
void bind_records(nb::module_& module);

}  // namespace finegrad::python
