// An access to a cell is followed element by element if it is small, at a fixed place, and not the
// whole; any other counts as touching everything. Sums commute with each other. Other writes keep
// their order, but may share a step.
#include "finegrad/plan/dependences.h"

namespace finegrad::plan {
namespace {

constexpr int64_t kLargestFineAccess = 256;

enum class Touch : uint8_t { Read, Sum, Write };

// The last ordered write, and the sums and reads since.
struct Marks {
  Id write = kNoId;
  Id sums = kNoId;
  Id reads = kNoId;

  bool operator==(const Marks& other) const = default;
};

// The marks of a cell's elements, in pages that are made when first touched: a few stores into a
// huge tensor must not cost memory for all of it.
class ElementMarks {
 public:
  void cover(int64_t size) {
    size_ = size;
    pages_.resize((size + kPage - 1) / kPage);
  }
  Marks& operator[](size_t index) {
    std::vector<Marks>& page = pages_[index / kPage];
    if (page.empty()) page.resize(std::min(size_, kPage));
    return page[index % kPage];
  }

 private:
  static constexpr int64_t kPage = 1024;

  int64_t size_ = 0;
  std::vector<std::vector<Marks>> pages_;
};

struct Cell {
  Marks coarse;
  Marks any_fine;  // `write` is a join of them all here
  ElementMarks elements;
};

class Finder {
 public:
  explicit Finder(const Graph& graph) : graph_(graph), source_(graph.values.size(), kNoId) {
    found_.depth.resize(graph.tasks.size());
  }

  Dependences run() {
    Id last_effect = kNoId;
    for (now_ = 0; now_ < graph_.tasks.size(); ++now_) {
      const Task& task = graph_.tasks[now_];
      if (task.kind == Kind::Call && graph_.routines[task.detail]->has_effects()) {
        follow(std::exchange(last_effect, now_), true);
      }
      // A task may read the cell that it writes, and must not wait for itself.
      for_each_touch(task, &Finder::wait);
      for_each_touch(task, &Finder::mark);
    }
    return std::move(found_);
  }

 private:
  void for_each_touch(const Task& task, void (Finder::*f)(const Place&, bool, Touch)) {
    for (const Operand& input : graph_.inputs_of(task))
      (this->*f)(input.data, input.shifted(), Touch::Read);
    for (const Operand& operand : graph_.all(task)) {
      if (operand.shifted()) (this->*f)(operand.shift, false, Touch::Read);
    }
    for (const Operand& out : graph_.outputs_of(task)) {
      (this->*f)(out.data, out.shifted(), task.write == Write::Sum ? Touch::Sum : Touch::Write);
    }
  }

  void follow(Id earlier, bool weakly = false) {
    if (earlier == kNoId) return;
    (weakly ? found_.weak : found_.strict).push_back({earlier, now_});
    found_.depth[now_] = std::max(found_.depth[now_], found_.depth[earlier] + (weakly ? 0 : 1));
  }

  Id joined(Id earlier) {
    if (earlier == kNoId || earlier == now_) return now_;
    const auto join = static_cast<Id>(found_.depth.size());
    found_.depth.push_back(std::max(found_.depth[earlier], found_.depth[now_]));
    found_.strict.push_back({earlier, join});
    found_.strict.push_back({now_, join});
    return join;
  }

  void wait_for(const Marks& marks, Touch touch, bool write_is_a_task) {
    follow(marks.write, touch == Touch::Write && write_is_a_task);
    if (touch != Touch::Sum) follow(marks.sums);
    if (touch != Touch::Read) follow(marks.reads);
  }

  Marks marked(Marks marks, Touch touch) {
    if (touch == Touch::Write) return {now_, kNoId, kNoId};
    Id& since = touch == Touch::Sum ? marks.sums : marks.reads;
    since = joined(since);
    return marks;
  }

  bool is_fine(const Place& place, bool shifted) const {
    const Pattern& pattern = graph_.pattern(place);
    const int64_t count = std::min(pattern.numel(), pattern.extent);
    return !shifted && pattern.numel() <= kLargestFineAccess &&
           count < graph_.values[place.value].size;
  }

  Cell& cell_of(Id value) {
    if (source_[value] == kNoId) {
      source_[value] = static_cast<Id>(cells_.size());
      cells_.emplace_back();
    }
    return cells_[source_[value]];
  }

  void wait(const Place& place, bool shifted, Touch touch) {
    if (!graph_.values[place.value].cell) {
      if (touch == Touch::Read) follow(source_[place.value]);
      return;
    }
    Cell& cell = cell_of(place.value);
    wait_for(cell.coarse, touch, true);
    if (!is_fine(place, shifted)) return wait_for(cell.any_fine, touch, false);
    cell.elements.cover(graph_.values[place.value].size);
    Marks last;
    graph_.pattern(place).for_each([&](int64_t index) {
      const Marks& marks = cell.elements[place.offset + index];
      if (marks != last) wait_for(last = marks, touch, true);
    });
  }

  void mark(const Place& place, bool shifted, Touch touch) {
    if (!graph_.values[place.value].cell) {
      if (touch != Touch::Read) source_[place.value] = now_;
      return;
    }
    Cell& cell = cell_of(place.value);
    if (!is_fine(place, shifted)) {
      cell.coarse = marked(cell.coarse, touch);
      if (touch == Touch::Write) cell.any_fine = {};
      return;
    }
    if (touch == Touch::Write) {
      cell.any_fine.write = joined(cell.any_fine.write);
    } else {
      cell.any_fine = marked(cell.any_fine, touch);
    }
    Marks before;
    Marks after = marked(before, touch);
    graph_.pattern(place).for_each([&](int64_t index) {
      Marks& marks = cell.elements[place.offset + index];
      if (marks != before && marks != after) after = marked(before = marks, touch);
      marks = after;
    });
  }

  const Graph& graph_;
  std::vector<Id> source_;  // for each value, the task that made it, or its place in `cells_`
  std::vector<Cell> cells_;
  Dependences found_;
  Id now_ = 0;
};

}  // namespace

Dependences find_dependences(const Graph& graph) { return Finder(graph).run(); }

}  // namespace finegrad::plan
