#include "finegrad/trace/recorder.h"

#include <atomic>

namespace finegrad {

constinit thread_local Recorder* recorder = nullptr;

namespace {
constinit std::atomic<uint64_t> last_trace = 0;

// An instruction is added after its kernel has run, so throwing would leave a write without its
// history. The call needs no trace to go on.
constexpr std::string_view kNoMemory = "memory ran out while it was being recorded";
}  // namespace

void set_site(uint64_t site) { recorder->set_site(site); }

void refuse_replay(std::string_view reason) {
  if (recorder != nullptr) recorder->refuse(reason);
}

Recorder::Recorder(Purpose purpose)
    : number_(++last_trace), outer_(std::exchange(recorder, this)), purpose_(purpose) {}

void Recorder::stop() {
  if (std::exchange(active_, false)) recorder = outer_;
}

void Recorder::refuse(std::string_view reason) {
  if (purpose_ == Purpose::Replay) drop(reason);
}

void Recorder::drop(std::string_view reason) {
  if (!refusal_.empty()) return;
  trace_ = {};
  refusal_ = reason;
}

void Recorder::declare(Storage& storage, TraceBuffer::Origin origin) try {
  if (!refusal_.empty()) return;
  int64_t index = 0;
  if (origin == TraceBuffer::Origin::Input) {
    index = input_count_++;
  } else if (origin == TraceBuffer::Origin::Constant) {
    index = std::ssize(trace_.constants);
    trace_.constants.insert(trace_.constants.end(), storage.data, storage.at(storage.size));
  }
  storage.trace = number_;
  storage.buffer = static_cast<Id>(trace_.buffers.size());
  trace_.buffers.push_back({origin, storage.dtype, storage.size, index});
} catch (const std::bad_alloc&) {
  drop(kNoMemory);
}

Id Recorder::buffer_of(const Storage& storage) {
  if (purpose_ == Purpose::Listing && !knows(storage))
    declare(const_cast<Storage&>(storage), TraceBuffer::Origin::Input);
  if (knows(storage)) return storage.buffer;
  refuse("it uses a tensor that is neither one of its inputs nor made by it");
  return kNoId;
}

Access Recorder::access(const View& view, const Dims& shape, const View* offsets) {
  const LayoutData& layout = *view.layout;
  Access access{buffer_of(*view.storage), shift_buffer(layout.shift),
                view.offset - layout.shift.value(),
                Layout(layout.sizes, layout.strides).broadcast(shape), Layout()};
  if (access.shift != kNoId) access.shift_layout = Layout().broadcast(shape);
  if (offsets == nullptr || !refusal_.empty()) return access;

  Access moves = this->access(*offsets);
  if (access.shift != kNoId) {
    const Access total{static_cast<Id>(trace_.buffers.size()), kNoId, 0, moves.layout, {}};
    trace_.buffers.push_back({TraceBuffer::Origin::Result, DType::Int64, moves.layout->numel, 0});
    const Access terms[] = {moves,
                            {access.shift, kNoId, 0, Layout().broadcast(moves.layout->sizes), {}}};
    add({.op = Op::Add}, {&total, 1}, terms);
    moves = total;
  }
  access.shift = moves.buffer;
  access.shift_layout = moves.layout.broadcast(shape);
  return access;
}

void Recorder::add(Instruction instruction, std::span<const Access> outputs,
                   std::span<const Access> inputs) try {
  if (trace_.instructions.size() == kMaxInstructions) {
    drop("its trace is longer than the cap of " + std::to_string(kMaxInstructions) + " ops");
  }
  if (!refusal_.empty()) return;
  // How many copies a place makes varies from visit to visit, so they do not advance the site.
  if (instruction.kind != Kind::Map || instruction.op != Op::Copy ||
      instruction.write != Write::Store) {
    site_ = static_cast<uint32_t>(hash_of(site_, instruction.op));
  }
  instruction.site = site_;
  instruction.place = place_;
  instruction.first = static_cast<Id>(trace_.accesses.size());
  instruction.outputs = static_cast<Id>(outputs.size());
  instruction.inputs = static_cast<Id>(inputs.size());
  for (const Access& access : outputs) trace_.accesses.push_back(access);
  for (const Access& access : inputs) trace_.accesses.push_back(access);
  trace_.instructions.push_back(instruction);
} catch (const std::bad_alloc&) {
  drop(kNoMemory);
}

Id Recorder::bound_id(const Bound& bound) {
  if (!refusal_.empty()) return kNoId;
  return bound_ids_.intern_in(trace_.bounds, hash_of(bound.size, bound.stride), bound);
}

Id Recorder::routine_id(const std::shared_ptr<const Routine>& routine) {
  if (!refusal_.empty()) return kNoId;
  const uint64_t hash = hash_of(reinterpret_cast<uintptr_t>(routine.get()));
  return routine_ids_.intern_in(trace_.routines, hash, routine);
}

Ref<Storage>& Recorder::shift_for(const View& index, const Bound& bound, const Shift& earlier) {
  const ShiftKey key{buffer_of(*index.storage), shift_buffer(index.layout->shift),
                     index.storage->version,    bound_id(bound),
                     shift_buffer(earlier),     index.offset};
  // A dropped trace has no ids to tell keys apart by.
  if (!refusal_.empty()) {
    shifts_.assign(1, {});
    return shifts_[0];
  }
  const uint64_t hash = hash_of(key.index, key.version, key.bound, key.earlier, key.offset);
  const Id id = shift_ids_.intern_in(shift_keys_, hash, key);
  shifts_.resize(shift_keys_.size());
  return shifts_[id];
}

Recorder::Within::Within(uint32_t site)
    : site_(recorder->site_),
      context_(recorder->context_),
      named_sites_(std::exchange(recorder->named_sites_, true)) {
  recorder->site_ = recorder->context_ = static_cast<uint32_t>(hash_of(context_, site));
}

Recorder::Within::~Within() {
  recorder->site_ = site_;
  recorder->context_ = context_;
  recorder->named_sites_ = named_sites_;
}

}  // namespace finegrad
