// The one log that every source feeds. It only appends; `analyse` (report.h) makes sense of it.
//
// A source calls `add_tensor` when it first meets a storage, `add_op` when an op has ended, `save`
// and `unpack` as autograd does, and `free` when a storage dies. Any thread may call anything.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <unordered_map>

#include "finegrad/track/events.h"

namespace finegrad::track {

// Each tensor, op, access, save, unpack and free is one event.
inline constexpr int64_t kMaxEvents = 5'000'000;

// What the log has kept, for the analysis.
struct Journal {
  struct Tensor : TensorEvent {
    Text name = 0;
    Text module = kNone;  // of a parameter
  };
  struct Op : OpEvent {
    int64_t cost = 0;  // what it took of the step: the host's time, or the device's if that is more
    bool on_device = false;

    bool is_derivative() const { return phase == Phase::Backward && module == kNone; }
  };
  struct Save {
    Id tensor;
    uint64_t node;
    bool is_hooked;
  };
  // An op's reads and writes follow it, and have no time of their own.
  enum class What : uint8_t { Op, Read, Write, Save, Unpack, LetGo, Free, Step };
  struct Entry {
    What what;
    Id id;  // an op for Op, a save for Save and Unpack, else a tensor
    int64_t time;
  };

  std::shared_ptr<std::deque<std::string>> texts = std::make_shared<std::deque<std::string>>();
  std::deque<Entry> entries;
  std::deque<Tensor> tensors;
  std::deque<Op> ops;
  std::deque<Save> saves;
  std::vector<LineEvent> lines;
  std::set<Id> training_lines;
  int64_t end = 0;
  bool truncated = false;
};

class Log {
 public:
  // Throws ValueError unless 0 < max_events < 2^31.
  explicit Log(int64_t max_events = kMaxEvents);

  int64_t now() const { return (std::chrono::steady_clock::now() - began_).count(); }
  // The same for a count of the steady clock's that was taken earlier.
  int64_t time_of(int64_t ticks) const { return ticks - began_.time_since_epoch().count(); }
  Text intern(std::string_view text);
  std::string text(Text id) const;
  Id add_line(const LineEvent& line);

  // False after `stop` or once the cap is reached. Events are then dropped, and ids are kNone,
  // which every method accepts.
  bool is_recording() const { return recording_.load(std::memory_order_relaxed); }
  void stop();
  // Empty unless the cap was reached. The source shows it, once, in its own way.
  std::string warning() const;

  // `key` is any address that stands for the storage until `free`. It is null for a source
  // that keeps the id itself.
  Id find(const void* key) const;
  Id add_tensor(const void* key, TensorEvent tensor);
  void free(const void* key);
  void free(Id tensor, int64_t time);
  void set_name(Id tensor, std::string_view name);
  // For a storage that has been resized.
  void set_size(Id tensor, std::vector<int64_t> shape, int64_t bytes);
  // Names it `path`, unless it has a name, and places it in the module that `path` is part of.
  // With a `part`, such as "grad", it is that part of the parameter at `path`.
  void set_parameter(Id tensor, std::string_view path, std::string_view part = {});

  // A tensor may be listed more than once.
  Id add_op(const OpEvent& op, std::span<const Id> reads, std::span<const Id> writes);
  // Replaces an op's times by those that a device measured.
  void set_device_times(Id op, int64_t start, int64_t end);

  // `node` keeps the tensor for its backward; the op that made the node may be added before or
  // after. `is_hooked` says that it is kept by a saved-tensor hook of the user's.
  Id save(Id tensor, uint64_t node, bool is_hooked = false);
  // Counts as a read by the next op of a node's backward, unless another reads the tensor first.
  void unpack(Id save);
  // From the next save or unpack on, only autograd holds the tensor, so offloading could free it.
  void let_go(Id tensor);

  // `line` starts a backward, so the loops around it are the training's, not slow ones.
  void add_training_line(Id line);
  // A backward that leaves gradients on the parameters has ended, and with it a step.
  void end_step();

  // Calls `read` with the journal, while no other thread adds to it.
  template <class Read>
  auto read(Read&& read) const {
    const std::lock_guard lock(mutex_);
    return read(journal_, is_recording() ? now() : journal_.end);
  }

 private:
  bool has_room(size_t events);
  Text intern_locked(std::string_view text);

  mutable std::mutex mutex_;
  Journal journal_;
  std::unordered_map<std::string_view, Text> text_ids_;
  std::unordered_map<const void*, Id> live_;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  int64_t max_events_;
  std::atomic<bool> recording_ = true;
};

}  // namespace finegrad::track
