#include "finegrad/track/analysis.h"

#include <algorithm>

namespace finegrad::track {
namespace {

std::string_view common_module(std::string_view a, std::string_view b) {
  while (a != b) {
    std::string_view& longer = a.size() > b.size() ? a : b;
    longer = parent_of(longer);
  }
  return a;
}

}  // namespace

Origins::Origins(const Journal& journal) : journal_(journal) {
  for (const Journal::Op& op : journal.ops) {
    if (op.node != 0 && !op.is_derivative()) {
      makers_.try_emplace(op.node, static_cast<Id>(modules_.size()));
    }
    modules_.push_back((*journal.texts)[op.module < kInferred ? op.module : 0]);
  }
  infer_modules();
}

void Origins::infer_modules() {
  std::vector<bool> is_placed(modules_.size());
  Id op = 0;
  for (const Journal::Entry& entry : journal_.entries) {
    if (entry.what == Journal::What::Op) op = entry.id;
    if (entry.what != Journal::What::Read || journal_.ops[op].module != kInferred) continue;
    const Text home = journal_.tensors[entry.id].module;
    if (home == kNone || is_placed[op]) continue;
    modules_[op] = (*journal_.texts)[home];
    is_placed[op] = true;
  }
  const auto share = [&](Id from, Id to) {
    const uint64_t node = journal_.ops[from].node;
    if (!is_placed[from] || is_placed[to] || node == 0 || journal_.ops[to].node != node) return;
    modules_[to] = modules_[from];
    is_placed[to] = true;
  };
  // One of finegrad's ops may be several in a row here.
  for (Id id = 1; id < modules_.size(); ++id) share(id - 1, id);
  for (auto id = static_cast<Id>(modules_.size()); id-- > 1;) share(id, id - 1);
  Id before = kNone;
  for (Id id = 0; id < modules_.size(); ++id) {
    if (journal_.ops[id].phase != Phase::Forward) {
      before = kNone;
    } else if (is_placed[id]) {
      for (Id between = before == kNone ? id : before + 1; between < id; ++between) {
        if (journal_.ops[between].module != kInferred) continue;
        modules_[between] = common_module(modules_[before], modules_[id]);
      }
      before = id;
    }
  }
}

Id Origins::maker(uint64_t node) const {
  const auto known = makers_.find(node);
  return known == makers_.end() ? kNone : known->second;
}

Id Origins::origin(Id op) const {
  const Id id = journal_.ops[op].module == kNone ? maker(journal_.ops[op].node) : kNone;
  return id == kNone ? op : id;
}

Report analyse(const Log& log) {
  return log.read([](const Journal& journal, int64_t end) {
    Report report;
    report.texts = journal.texts;
    report.events = static_cast<int64_t>(journal.entries.size() + journal.tensors.size());
    report.truncated = journal.truncated;
    report.duration = end;
    for (const Journal::Op& op : journal.ops) report.duration = std::max(report.duration, op.end);

    const Origins origins(journal);
    follow_lives(journal, origins, report);
    measure_memory(journal, report);
    time_modules(journal, origins, report);
    find_slow_lines(journal, origins, report);
    return report;
  });
}

}  // namespace finegrad::track
