// Builds a trace from the primitives that a thread runs.
#pragma once

#include <string>

#include "finegrad/tensor/view.h"
#include "finegrad/trace/id_table.h"
#include "finegrad/trace/trace.h"
#include "finegrad/trace/tracing.h"

namespace finegrad {

// A longer trace is dropped, as is one that memory cannot hold, and its call stays eager.
inline constexpr size_t kMaxInstructions = 16'000'000;

class Recorder {
 public:
  // A trace that is only to be shown takes any storage as an input, and only its length ends it.
  enum class Purpose : uint8_t { Replay, Listing };

  // Becomes this thread's recorder until `stop`.
  explicit Recorder(Purpose purpose = Purpose::Replay);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() { stop(); }
  void stop();

  // Every storage is declared before an instruction names it.
  void declare(Storage& storage, TraceBuffer::Origin origin);
  bool knows(const Storage& storage) const { return storage.trace == number_; }
  // Prevents replay, and gives kNoId, if `storage` was never declared.
  Id buffer_of(const Storage& storage);

  // A view's access, stretched to `shape` and moved on by `offsets` if there are any.
  Access access(const View& view, const Dims& shape, const View* offsets = nullptr);
  Access access(const View& view) { return access(view, view.layout->sizes); }

  void add(Instruction instruction, std::span<const Access> outputs,
           std::span<const Access> inputs);
  Id bound_id(const Bound& bound);
  Id routine_id(const std::shared_ptr<const Routine>& routine);

  // The storage in which the shift that comes of this index is kept; null the first time, for the
  // caller to fill. `a[k] += v` indexes twice, and both must be seen to be the same place.
  Ref<Storage>& shift_for(const View& index, const Bound& bound, const Shift& earlier);

  void set_site(uint64_t site) {
    named_sites_ = true;
    enter(site);
  }
  void suggest_site(const void* return_address) {
    if (!named_sites_) enter(reinterpret_cast<uintptr_t>(return_address));
  }
  uint32_t site() const { return site_; }

  // While it lives, sites derive from `site`; afterwards they go on from where they were. A node's
  // backward runs within the site of its forward, and the turns of a loop inside an op within one.
  class Within {
   public:
    explicit Within(uint32_t site);
    Within(const Within&) = delete;
    Within& operator=(const Within&) = delete;
    ~Within();

   private:
    uint32_t site_;
    uint32_t context_;
    bool named_sites_;
  };

  void refuse(std::string_view reason);
  const std::string& refusal() const { return refusal_; }
  Trace& trace() { return trace_; }

 private:
  struct ShiftKey {
    Id index, index_shift, version, bound, earlier;
    int64_t offset;
    bool operator==(const ShiftKey& other) const = default;
  };

  void enter(uint64_t place) {
    place_ = static_cast<uint32_t>(place);
    site_ = static_cast<uint32_t>(hash_of(place, context_));
  }
  void drop(std::string_view reason);
  Id shift_buffer(const Shift& shift) { return shift.amount ? buffer_of(*shift.amount) : kNoId; }

  Trace trace_;
  std::string refusal_;
  uint64_t number_;
  Recorder* outer_;
  Purpose purpose_;
  bool active_ = true;
  int64_t input_count_ = 0;
  uint32_t site_ = 0;
  uint32_t place_ = 0;
  uint32_t context_ = 0;
  bool named_sites_ = false;
  IdTable bound_ids_, routine_ids_, shift_ids_;
  std::vector<ShiftKey> shift_keys_;
  std::vector<Ref<Storage>> shifts_;
};

// Tells the trace which line of C++ called the function that this is written in.
#define FINEGRAD_NOTE_CALLER() \
  if (recorder != nullptr) recorder->suggest_site(__builtin_return_address(0))

}  // namespace finegrad
