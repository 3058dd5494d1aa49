// Paths number their buffers alike until they part, so one number means one value all the way from
// the root to a leaf.
#include "finegrad/region/path_tree.h"

#include <algorithm>
#include <set>
#include <unordered_map>

namespace finegrad::region {
namespace {

using Paths = std::vector<std::shared_ptr<const Path>>;

constexpr int64_t kAlignment = 8;

void collect(const TreeNode& node, std::vector<std::shared_ptr<const Segment>>& segments) {
  if (node.segment) segments.push_back(node.segment);
  for (const TreeNode& child : node.children) collect(child, segments);
}

bool writes(const Path& path, Id begin, Id end, Id buffer) {
  if (path.first_write[buffer] >= begin) return path.first_write[buffer] < end;
  return std::any_of(path.trace.instructions.begin() + begin, path.trace.instructions.begin() + end,
                     [&](const Instruction& instruction) {
                       const auto outputs = path.accesses(instruction).first(instruction.outputs);
                       return std::ranges::find(outputs, buffer, &Access::buffer) != outputs.end();
                     });
}

}  // namespace

class PathTree::Builder {
 public:
  explicit Builder(PathTree& tree) : tree_(tree) {
    collect(tree.root_, earlier_);
    std::set<Id> needs;
    tree.root_ = grow(tree.paths_, 0, needs);
    assign_slots(tree.root_, {}, 0);
  }

 private:
  // `paths` agree up to `begin`. Adds what the subtree needs from before that to `needs`.
  TreeNode grow(const Paths& paths, Id begin, std::set<Id>& needs) {
    const Path& first = *paths[0];
    TreeNode node;
    Segment::Stretch stretch{paths[0], begin, static_cast<Id>(first.trace.instructions.size()),
                             first.outputs};
    if (paths.size() > 1) {
      size_t check = first.checks.size();
      for (const auto& path : paths) check = std::min(check, common_checks(first, *path));
      stretch.end = first.checks[check];
      stretch.results.clear();
      for (const Id buffer : branch(paths, check, node)) {
        if (writes(first, begin, stretch.end, buffer)) {
          stretch.results.push_back(buffer);
        } else {
          needs.insert(buffer);
        }
      }
    }
    node.segment = segment_for(std::move(stretch));
    needs.insert(node.segment->operands().begin(), node.segment->operands().end());
    return node;
  }

  // Gives `node` a child for each value that the check expects, and returns what they need.
  std::set<Id> branch(Paths paths, size_t check, TreeNode& node) {
    std::set<Id> needs;
    while (!paths.empty()) {
      const Path& first = *paths[0];
      const std::span<const std::byte> condition = first.constant(first.expected(check));
      const auto others = std::stable_partition(paths.begin(), paths.end(), [&](const auto& path) {
        return std::ranges::equal(path->constant(path->expected(check)), condition);
      });
      node.children.push_back(grow({paths.begin(), others}, first.checks[check] + 1, needs));
      node.children.back().condition = condition;
      paths.erase(paths.begin(), others);
    }
    return needs;
  }

  std::shared_ptr<const Segment> segment_for(Segment::Stretch stretch) const {
    const auto same = std::ranges::find(earlier_, stretch, &Segment::stretch);
    return same != earlier_.end() ? *same
                                  : std::make_shared<Segment>(std::move(stretch), tree_.passes_);
  }

  void assign_slots(TreeNode& node, std::unordered_map<Id, int64_t> starts, int64_t top) {
    const Path& path = node.path();
    const Segment::Stretch& stretch = node.segment->stretch();
    const auto slot = [&](Id id, bool in_frame) {
      const TraceBuffer& buffer = path.trace.buffers[id];
      if (in_frame && starts.try_emplace(id, top).second) {
        top += (path.bytes(id) + kAlignment - 1) / kAlignment * kAlignment;
      }
      return Slot{id, buffer.dtype, buffer.size, in_frame ? starts[id] : Slot::kOutside};
    };
    const bool is_leaf = node.children.empty();
    for (const Id id : node.segment->operands()) {
      node.operands.push_back(slot(id, id >= path.inputs.size()));
    }
    for (const Id id : stretch.results) node.results.push_back(slot(id, !is_leaf));
    if (is_leaf) return;
    node.results.push_back(
        slot(path.accesses(path.trace.instructions[stretch.end])[1].buffer, true));
    tree_.frame_bytes_ = std::max(tree_.frame_bytes_, top);
    for (TreeNode& child : node.children) assign_slots(child, starts, top);
  }

  PathTree& tree_;
  std::vector<std::shared_ptr<const Segment>> earlier_;
};

PathTree::PathTree(std::shared_ptr<const Path> only, const Passes& passes)
    : paths_{std::move(only)}, passes_(passes) {
  const Builder builder(*this);
}

bool PathTree::fits(const Path& path) const {
  const auto shared = [&](const auto& other) { return common_checks(path, *other); };
  const auto nearest = std::ranges::max_element(paths_, {}, shared);
  return part_at(path, **nearest, shared(*nearest));
}

std::shared_ptr<const PathTree> PathTree::with(std::shared_ptr<const Path> path) const {
  auto grown = std::make_shared<PathTree>(*this);
  grown->paths_.push_back(std::move(path));
  const Builder builder(*grown);
  return grown;
}

int64_t PathTree::work() const {
  int64_t total = 0;
  for (const auto& path : paths_) total += path->work;
  return total / std::ssize(paths_);
}

bool PathTree::needs_host() const { return std::ranges::any_of(paths_, &Path::needs_host); }

}  // namespace finegrad::region
