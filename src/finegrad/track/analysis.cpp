#include "finegrad/track/analysis.h"

#include <algorithm>

namespace finegrad::track {

Origins::Origins(const Journal& journal) : journal_(journal) {
  Id id = 0;
  for (const Journal::Op& op : journal.ops) {
    if (op.node != 0 && !op.is_derivative()) makers_.try_emplace(op.node, id);
    ++id;
  }
}

Id Origins::maker(uint64_t node) const {
  const auto known = makers_.find(node);
  return known == makers_.end() ? kNone : known->second;
}

const Journal::Op& Origins::origin(const Journal::Op& op) const {
  const Id id = op.module == kNone ? maker(op.node) : kNone;
  return id == kNone ? op : journal_.ops[id];
}

Text Origins::module(const Journal::Op& op) const {
  const Text path = origin(op).module;
  return path == kNone ? 0 : path;
}

Id Origins::line(const Journal::Op& op) const { return origin(op).line; }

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
