// Forward and backward time by module, as a tree in the order in which the modules first ran.
#include "finegrad/track/analysis.h"

namespace finegrad::track {
namespace {

class ModuleTree {
 public:
  ModuleTree() : branches_(1), places_{{"", 0}} {}

  void add(std::string_view path, Phase phase, int64_t time) {
    ModuleTime& times = branches_[place_of(path)].times;
    (phase == Phase::Forward ? times.own_forward : times.own_backward) += time;
  }

  // Appends a module and those within it, and gives its totals.
  ModuleTime list(size_t place, std::vector<ModuleTime>& out) const {
    ModuleTime times = branches_[place].times;
    times.forward = times.own_forward;
    times.backward = times.own_backward;
    const size_t row = out.size();
    out.emplace_back();
    for (const size_t child : branches_[place].children) {
      const ModuleTime within = list(child, out);
      times.forward += within.forward;
      times.backward += within.backward;
    }
    return out[row] = times;
  }

 private:
  struct Branch {
    ModuleTime times;
    std::vector<size_t> children;
  };

  size_t place_of(std::string_view path) {
    if (const auto known = places_.find(path); known != places_.end()) return known->second;
    const size_t parent = place_of(parent_of(path));
    branches_[parent].children.push_back(branches_.size());
    branches_.push_back({{.path = path}, {}});
    return places_[path] = branches_.size() - 1;
  }

  std::vector<Branch> branches_;
  std::unordered_map<std::string_view, size_t> places_;
};

}  // namespace

void time_modules(const Journal& journal, const Origins& origins, Report& report) {
  ModuleTree tree;
  for (Id id = 0; id < journal.ops.size(); ++id) {
    const Journal::Op& op = journal.ops[id];
    if (op.phase != Phase::Optimizer) tree.add(origins.module(id), op.phase, op.end - op.start);
  }
  tree.list(0, report.modules);
}

}  // namespace finegrad::track
