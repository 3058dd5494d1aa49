#include <map>

#include "finegrad/plan/builder.h"
#include "finegrad/plan/stages.h"

namespace finegrad::plan {
namespace {

constexpr int64_t kLargestStaged = 4096;
constexpr int64_t kLargestTransposed = 65536;
constexpr int64_t kShortestRow = 4;
constexpr Id kManyReads = 4;

struct Part {
  Place place;
  Id reads = 0;
  Id products = 0;  // among those reads
  Id copy = kNoId;
};

class Stager {
 public:
  explicit Stager(Builder& builder) : builder_(builder), graph_(builder.graph) {}

  void run() {
    for (const Task& task : graph_.tasks) {
      for (const Operand& input : graph_.inputs_of(task)) {
        if (!may_stage(task, input)) continue;
        Part& part = parts_[part_of(input.data)];
        ++part.reads;
        if (task.kind == Kind::Product) ++part.products;
      }
    }
    bool any = false;
    for (Id id = 0; id < parts_.size(); ++id) {
      if (!is_staged(parts_[id])) continue;
      any = true;
      const Place& place = parts_[id].place;
      if (graph_.pattern(place).layout->contiguous) runs_[{place.value, place.offset}] = id;
    }
    if (!any) return;

    const std::vector<Task> tasks = std::exchange(graph_.tasks, {});
    graph_.tasks.reserve(tasks.size() + parts_.size());
    for (const Task& task : tasks) {
      builder_.site = task.site;
      builder_.place = task.place;
      for (Id at = task.first + task.outputs; at < task.first + task.outputs + task.inputs; ++at) {
        if (!may_stage(task, graph_.operands[at])) continue;
        const Place staged = redirect(graph_.operands[at].data);
        graph_.operands[at].data = staged;
      }
      graph_.tasks.push_back(task);
    }
  }

 private:
  // Products are fastest where the rows of their second factor are contiguous.
  bool is_transposed(const Place& factor) const {
    const LayoutData& layout = *graph_.pattern(factor).layout;
    return layout.sizes[1] >= kShortestRow && layout.strides[1] > 1 &&
           layout.numel <= kLargestTransposed && !layout.may_overlap();
  }

  bool may_stage(const Task& task, const Operand& input) const {
    const Value& value = graph_.values[input.data.value];
    if (task.kind == Kind::Product)
      return &input == &graph_.inputs_of(task)[1] && !value.cell && is_transposed(input.data);
    if (task.kind != Kind::Map || !value.placed || value.kept || value.location.base == kArena ||
        input.shifted()) {
      return false;
    }
    const Pattern& pattern = graph_.pattern(input.data);
    return !pattern.is_point() && pattern.numel() <= kLargestStaged;
  }

  Id part_of(const Place& place) {
    const auto fresh = static_cast<Id>(parts_.size());
    const Id id = ids_.intern(hash_of(place.value, place.pattern, place.offset), fresh,
                              [&](Id other) { return parts_[other].place == place; });
    if (id == fresh) parts_.push_back({place});
    return id;
  }

  bool is_staged(const Part& part) const {
    if (part.products != 0) return part.products >= kManyReads;
    const Pattern& pattern = graph_.pattern(part.place);
    const bool gathered = !pattern.layout->contiguous;
    return part.reads >= (gathered ? 2 : kManyReads) && pattern.table.empty() &&
           !pattern.layout->may_overlap() && pattern.numel() < graph_.values[part.place.value].size;
  }

  Id copy_of(Part& part) {
    if (part.copy == kNoId) part.copy = builder_.gather({part.place}).value;
    return part.copy;
  }

  Place redirect(Place place) {
    if (Part& part = parts_[part_of(place)]; is_staged(part)) {
      const Id value = copy_of(part);
      return {value, builder_.dense_pattern(graph_.pattern(place).layout->sizes), 0};
    }
    // Other reads within a staged run use its copy too.
    auto run = runs_.upper_bound({place.value, place.offset});
    if (run == runs_.begin() || (--run)->first.first != place.value) return place;
    Part& part = parts_[run->second];
    const int64_t offset = place.offset - part.place.offset;
    if (offset + graph_.pattern(place).extent > graph_.pattern(part.place).numel()) return place;
    return {copy_of(part), place.pattern, offset};
  }

  Builder& builder_;
  Graph& graph_;
  IdTable ids_;
  std::vector<Part> parts_;
  std::map<std::pair<Id, int64_t>, Id> runs_;
};

}  // namespace

void stage_inputs(Builder& builder) { Stager(builder).run(); }

}  // namespace finegrad::plan
