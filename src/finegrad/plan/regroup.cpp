#include <numeric>

#include "finegrad/plan/stages.h"

namespace finegrad::plan {
namespace {

class Regrouper {
 public:
  Regrouper(Trace& trace, Request& request)
      : trace_(trace), request_(request), uses_(trace.buffers.size()) {
    for (const Instruction& instruction : trace.instructions) {
      for (const Access& access : trace.inputs(instruction)) ++uses_[access.buffer].reads;
      for (const Access& access : trace.outputs(instruction)) ++uses_[access.buffer].writes;
      for (const Access& access : trace.all(instruction)) {
        if (access.shift != kNoId) uses_[access.shift].reads += 2;
      }
    }
    for (const Id buffer : request.outputs) uses_[buffer].reads += 2;
    for (const Id buffer : request.kept) uses_[buffer].reads += 2;
  }

  void run() {
    links_.resize(trace_.instructions.size());
    for (Id at = 0; at < trace_.instructions.size(); ++at) {
      Instruction& instruction = trace_.instructions[at];
      if (is_plain(instruction, Op::Copy)) fold_store(instruction);
      if (is_plain(instruction, Op::Add)) find_link(at);
      for (const Access& out : trace_.outputs(instruction)) uses_[out.buffer].last_write = at;
    }
    merge_chains();
  }

 private:
  struct Uses {
    Id reads = 0;
    Id writes = 0;
    Id last_write = kNoId;
  };
  // An addition's part in a running sum.
  struct Link {
    int8_t total = -1;  // which operand is the sum so far
    bool first = false;
  };

  static bool is_plain(const Instruction& instruction, Op op) {
    return instruction.kind == Kind::Map && instruction.op == op &&
           instruction.write == Write::Store && !instruction.dropped;
  }

  // The addition whose result is `access` and has no other use, or kNoId.
  Id sole_sum(const Access& access) {
    const Uses& uses = uses_[access.buffer];
    if (uses.reads != 1 || uses.writes != 1 || uses.last_write == kNoId) return kNoId;
    const Instruction& maker = trace_.instructions[uses.last_write];
    return is_plain(maker, Op::Add) && trace_.outputs(maker)[0] == access ? uses.last_write : kNoId;
  }

  bool written_since(Id buffer, Id at) const {
    return uses_[buffer].last_write != kNoId && uses_[buffer].last_write > at;
  }

  // t = a[k] + v; a[k] = t
  void fold_store(Instruction& store) {
    const Access& target = trace_.outputs(store)[0];
    Access& source = trace_.inputs(store)[0];
    const Id at = sole_sum(source);
    if (at == kNoId || links_[at].total >= 0 || written_since(target.buffer, at)) return;
    Instruction& addition = trace_.instructions[at];
    const std::span<Access> terms = trace_.inputs(addition);
    if ((terms[0] != target && terms[1] != target) || target.layout->may_overlap()) return;
    const Access& other = terms[terms[0] == target ? 1 : 0];
    if (other.buffer == target.buffer || written_since(other.buffer, at)) return;
    source = other;
    store.write = Write::Add;
    addition.dropped = true;
  }

  // total = total + v
  void find_link(Id at) {
    const Instruction& addition = trace_.instructions[at];
    const Layout& layout = trace_.outputs(addition)[0].layout;
    for (const int8_t side : {int8_t{0}, int8_t{1}}) {
      const Access& total = trace_.inputs(addition)[side];
      const Id before = total.layout == layout ? sole_sum(total) : kNoId;
      if (before == kNoId) continue;
      links_[at].total = side;
      // The first term is added like the rest, so that it batches with them.
      if (links_[before].total < 0 && trace_.instructions[before].site == addition.site) {
        links_[before] = {side, true};
      }
      return;
    }
  }

  void merge_chains() {
    std::vector<Id> name(trace_.buffers.size());
    std::iota(name.begin(), name.end(), 0);
    std::vector<Instruction> merged;
    merged.reserve(trace_.instructions.size());
    for (Id at = 0; at < trace_.instructions.size(); ++at) {
      Instruction instruction = trace_.instructions[at];
      if (instruction.dropped) continue;
      for (Access& access : trace_.all(instruction)) {
        access.buffer = name[access.buffer];
        if (access.shift != kNoId) access.shift = name[access.shift];
      }
      if (const Link link = links_[at]; link.total >= 0) {
        Access& out = trace_.outputs(instruction)[0];
        const Access total = trace_.inputs(instruction)[link.total];
        trace_.inputs(instruction)[0] = Access(trace_.inputs(instruction)[1 - link.total]);
        instruction.op = Op::Copy;
        instruction.inputs = 1;
        if (link.first) {
          merged.push_back(instruction);
          merged.back().first = static_cast<Id>(trace_.accesses.size());
          trace_.accesses.push_back(Access(out));
          trace_.accesses.push_back(total);
        } else {
          out.buffer = name[out.buffer] = total.buffer;
        }
        instruction.write = Write::Add;
      }
      merged.push_back(instruction);
    }
    trace_.instructions = std::move(merged);
    for (Id& buffer : request_.outputs) buffer = name[buffer];
    for (Id& buffer : request_.kept) buffer = name[buffer];
  }

  Trace& trace_;
  Request& request_;
  std::vector<Uses> uses_;
  std::vector<Link> links_;
};

}  // namespace

void regroup(Trace& trace, Request& request) { Regrouper(trace, request).run(); }

}  // namespace finegrad::plan
