#include <limits>
#include <unordered_map>

#include "finegrad/plan/contents.h"
#include "finegrad/plan/stages.h"

namespace finegrad::plan {
namespace {

// Following a buffer element by element costs planning time. It is spent if it comes to no more
// than this many elements for each instruction that touches the buffer.
constexpr int64_t kElementsPerAccess = 4096;
// The same where that saves only a fill with zeros.
constexpr int64_t kElementsPerSum = 1024;

// What the whole trace does with a buffer.
struct BufferUse {
  Id last_write = 0;
  Id last_use = 0;
  int64_t accesses = 0;
  int64_t elements = 0;
};

struct Turn {
  Id task, buffer;
};

class Renamer {
 public:
  Renamer(Trace& trace, const Request& request, bool forward_copies, Builder& builder)
      : trace_(trace),
        request_(request),
        forward_copies_(forward_copies),
        builder_(builder),
        contents_(trace, builder),
        usage_(trace.buffers.size()),
        in_place_(choose_sums(trace)) {}

  void run() {
    graph_.tasks.reserve(trace_.instructions.size());
    graph_.operands.reserve(trace_.accesses.size());
    graph_.values.reserve(trace_.buffers.size());
    survey();
    for (Id buffer = 0; buffer < trace_.buffers.size(); ++buffer) start(buffer);
    for (now_ = 0; now_ < trace_.instructions.size(); ++now_) {
      const Instruction& instruction = trace_.instructions[now_];
      builder_.site = instruction.site;
      builder_.place = instruction.place;
      visit(instruction);
      for (const Access& access : trace_.inputs(instruction)) {
        if (usage_[access.buffer].last_use == now_) contents_.forget(access.buffer);
      }
    }
    builder_.site = 0;
    for (const Id buffer : request_.outputs) deliver(buffer);
    for (const Id buffer : request_.kept) graph_.kept.push_back(keep(buffer, false));
    graph_.bounds = std::move(trace_.bounds);
    graph_.routines = std::move(trace_.routines);
  }

 private:
  void survey() {
    for (Id at = 0; at < trace_.instructions.size(); ++at) {
      const Instruction& instruction = trace_.instructions[at];
      for (const Access& access : trace_.outputs(instruction))
        usage_[access.buffer].last_write = at;
      for (const Access& access : trace_.all(instruction)) {
        BufferUse& usage = usage_[access.buffer];
        usage.last_use = at;
        ++usage.accesses;
        usage.elements += access.layout->numel;
      }
    }
    for (const Id buffer : request_.outputs) usage_[buffer].last_use = kNoId;
    for (const Id buffer : request_.kept) usage_[buffer].last_use = kNoId;
  }

  void start(Id id) {
    const TraceBuffer& buffer = trace_.buffers[id];
    if (buffer.origin == TraceBuffer::Origin::Zeros) {
      contents_.set(id, builder_.zero(buffer.dtype), 0, 0);
    } else if (buffer.origin == TraceBuffer::Origin::Constant) {
      const auto bytes =
          std::span(trace_.constants).subspan(buffer.index, buffer.size * size_of(buffer.dtype));
      contents_.set(id, builder_.constant(buffer.dtype, bytes));
    } else if (buffer.origin == TraceBuffer::Origin::Input) {
      const Request::Input& input = request_.inputs[buffer.index];
      const Id value = builder_.value(buffer.dtype, buffer.size);
      graph_.values[value].placed = true;
      if (input.whole_base && buffer.size <= kSmall) {
        graph_.copied_inputs.emplace_back(value, input.location.base);
      } else {
        graph_.values[value].location = input.location;
      }
      contents_.set(id, value);
    }
  }

  Place shift_of(const Access& access) {
    if (access.shift == kNoId) return {};
    return contents_.find(access.shift, builder_.squeezed(access.shift_layout), 0);
  }

  Operand read(const Access& access) {
    if (access.shift != kNoId && !contents_.is_run(access.buffer)) contents_.open(access.buffer);
    return {contents_.find(access.buffer, builder_.squeezed(access.layout), access.offset),
            shift_of(access)};
  }

  // In its own shape, by strides alone.
  Operand read_strided(const Access& access) {
    if (access.shift == kNoId || access.layout->numel == 0) {
      const Place place = contents_.find(access.buffer, access.layout, access.offset);
      if (graph_.pattern(place).table.empty()) return {place};
    }
    return {{builder_.gather(read(access)).value, builder_.dense_pattern(access.layout->sizes), 0}};
  }

  Operand in_place(const Access& access, const Layout& layout) {
    return {{contents_.open(access.buffer), builder_.pattern(layout), access.offset},
            shift_of(access)};
  }

  // A new value for all of the buffer.
  Operand define(const Access& access, const Layout& layout) {
    return {{contents_.define(access.buffer), builder_.pattern(layout), 0}};
  }

  // A new value for a part of the buffer.
  Operand fresh(Id buffer, const Layout& layout) {
    return {{builder_.value(trace_.buffers[buffer].dtype, layout->numel),
             builder_.dense_pattern(layout->sizes), 0}};
  }

  bool worth_following(Id buffer, int64_t elements_per_access = kElementsPerAccess) const {
    const BufferUse& usage = usage_[buffer];
    const int64_t size = trace_.buffers[buffer].size;
    return forward_copies_ && !contents_.is_open(buffer) &&
           size <= std::numeric_limits<int32_t>::max() &&
           size + usage.elements <= elements_per_access * usage.accesses;
  }

  // `stable` says that nothing will write over `source`.
  void store(const Access& target, Operand source, bool stable) {
    const Layout& layout = builder_.squeezed(target.layout);
    const bool nameable =
        forward_copies_ && stable && !source.shifted() &&
        graph_.values[source.data.value].dtype == trace_.buffers[target.buffer].dtype;
    if (trace_.is_whole(target)) {
      const Pattern& from = graph_.pattern(source.data);
      if (nameable && from.table.empty() &&
          (from.is_point() || from.layout == layout || layout->rank() == 1)) {
        const int64_t stride = from.is_point()         ? 0
                               : from.layout == layout ? 1
                                                       : from.layout->strides[0];
        return contents_.set(target.buffer, source.data.value, source.data.offset, stride);
      }
      return builder_.copy(define(target, layout), source);
    }
    if (target.shift != kNoId || !worth_following(target.buffer)) {
      return builder_.copy(in_place(target, layout), source);
    }
    if (!nameable || graph_.values[source.data.value].size > std::numeric_limits<int32_t>::max()) {
      const Operand copy = fresh(target.buffer, layout);
      builder_.copy(copy, std::exchange(source, copy));
    }
    contents_.patch(target.buffer, layout, target.offset, source.data);
  }

  // Whether the task last made at this site has the result that the instruction would work out, as
  // for what does not change in a loop; its buffer then shares that. If not, the caller adds a
  // task.
  bool repeats_last_turn(const Instruction& instruction, const Layout& layout,
                         std::span<const Operand> inputs) {
    if (!forward_copies_) return false;
    const Id buffer = trace_.outputs(instruction)[0].buffer;
    const Id site = site_ids_.intern_in(sites_, hash_of(instruction.site), instruction.site);
    const Turn now{static_cast<Id>(graph_.tasks.size()), buffer};
    if (site == last_turns_.size()) {
      last_turns_.push_back(now);
      return false;
    }
    const Turn last = std::exchange(last_turns_[site], now);
    const Task& task = graph_.tasks[last.task];
    const Place& result = graph_.outputs_of(task)[0].data;
    const auto may_change = [&](const Operand& operand) {
      return operand.shifted() || graph_.values[operand.data.value].cell;
    };
    if (task.kind != instruction.kind || task.op != instruction.op ||
        !std::ranges::equal(graph_.inputs_of(task), inputs) ||
        std::ranges::any_of(graph_.all(task), may_change) ||
        graph_.values[result.value].dtype != trace_.buffers[buffer].dtype ||
        result.pattern != builder_.pattern(layout)) {
      return false;
    }
    last_turns_[site] = last;
    contents_.share(last.buffer);
    contents_.set(buffer, result.value);
    return true;
  }

  void transfer(const Instruction& instruction) {
    const Access& target = trace_.outputs(instruction)[0];
    const Access& from = trace_.inputs(instruction)[0];
    const Operand source = read(from);
    const bool stable = !contents_.is_open(from.buffer) || usage_[from.buffer].last_write < now_;
    if (instruction.write == Write::Store) return store(target, source, stable);
    const Layout& layout = builder_.squeezed(target.layout);
    const bool whole = trace_.is_whole(target);
    if (in_place_[now_] || contents_.is_open(target.buffer) ||
        !(whole || (worth_following(target.buffer, kElementsPerSum) &&
                    contents_.is_one_piece(target.buffer, layout, target.offset)))) {
      return builder_.copy(in_place(target, layout), source, instruction.write);
    }
    const Operand terms[] = {read(target), source};
    if (instruction.write == Write::Sum && graph_.values[terms[0].data.value].zero) {
      return store(target, source, stable);
    }
    const Operand total = whole ? define(target, layout) : fresh(target.buffer, layout);
    builder_.add({.op = Op::Add}, {&total, 1}, terms);
    if (!whole) store(target, total, true);
  }

  void product(const Instruction& instruction) {
    const Access& target = trace_.outputs(instruction)[0];
    const Operand factors[] = {read_strided(trace_.inputs(instruction)[0]),
                               read_strided(trace_.inputs(instruction)[1])};
    const bool stores =
        instruction.write == Write::Store || (!in_place_[now_] && contents_.is_zero(target.buffer));
    if (stores ? trace_.is_whole(target) : target.shift == kNoId) {
      if (stores && repeats_last_turn(instruction, target.layout, factors)) return;
      const Operand out = stores ? define(target, target.layout) : in_place(target, target.layout);
      return builder_.add({.kind = Kind::Product, .write = stores ? Write::Store : Write::Sum},
                          {&out, 1}, factors);
    }
    const Layout& layout = builder_.squeezed(target.layout);
    const Operand result = fresh(target.buffer, layout);
    const Operand out{{result.data.value, builder_.dense_pattern(target.layout->sizes), 0}};
    builder_.add({.kind = Kind::Product}, {&out, 1}, factors);
    if (stores) return store(target, result, true);
    builder_.copy(in_place(target, layout), result, instruction.write);
  }

  void visit(const Instruction& instruction) {
    const bool call = instruction.kind == Kind::Call;
    if (!call && trace_.all(instruction)[0].layout->numel == 0) return;
    if (instruction.kind == Kind::Product) return product(instruction);
    if (instruction.kind == Kind::Map && instruction.op == Op::Copy) return transfer(instruction);
    operands_.resize(instruction.outputs);
    for (const Access& input : trace_.inputs(instruction)) {
      operands_.push_back(call ? read_strided(input) : read(input));
    }
    if (instruction.kind == Kind::Map &&
        repeats_last_turn(instruction, builder_.squeezed(trace_.outputs(instruction)[0].layout),
                          std::span(operands_).last(instruction.inputs))) {
      return;
    }
    Operand* next = operands_.data();
    for (const Access& out : trace_.outputs(instruction)) {
      *next++ = define(out, call ? out.layout : builder_.squeezed(out.layout));
    }
    const std::span<const Operand> all = operands_;
    if (instruction.kind == Kind::Check && all[0] == all[1]) return;
    builder_.add(instruction, all.first(instruction.outputs), all.last(instruction.inputs));
  }

  // The buffer in a value of the arena that outlasts the steps; if `alone`, in one that is its own.
  Place keep(Id buffer, bool alone) {
    Place start = contents_.run(buffer);
    const Value& value = graph_.values[start.value];
    if (value.location.base != kArena ||
        (alone && (value.placed || value.kept || value.size != trace_.buffers[buffer].size))) {
      start = {contents_.copy(buffer), kNoId, 0};
    }
    graph_.values[start.value].kept = true;
    return start;
  }

  void deliver(Id buffer) {
    const bool large = trace_.buffers[buffer].size > kSmall;
    const Place start = keep(buffer, large);
    if (large) {
      Value& value = graph_.values[start.value];
      value.placed = true;
      value.location = {request_.first_output + static_cast<Id>(graph_.outputs.size())};
    }
    graph_.outputs.push_back(start);
  }

  Trace& trace_;
  const Request& request_;
  bool forward_copies_;
  Builder& builder_;
  Graph& graph_ = builder_.graph;
  Contents contents_;
  std::vector<BufferUse> usage_;
  std::vector<bool> in_place_;
  std::vector<Operand> operands_;
  IdTable site_ids_;
  std::vector<uint32_t> sites_;
  std::vector<Turn> last_turns_;  // for each of `sites_`
  Id now_ = 0;
};

}  // namespace

void rename(Trace trace, const Request& request, bool forward_copies, Builder& builder) {
  Renamer(trace, request, forward_copies, builder).run();
}

}  // namespace finegrad::plan
