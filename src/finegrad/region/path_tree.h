// Paths merged for as long as they do the same. A tree never changes, so that a plan can keep one.
#pragma once

#include "finegrad/region/segment.h"

namespace finegrad::region {

// A value that goes into a segment or comes out of it. Between segments it waits in its call's
// frame.
struct Slot {
  // For an input or an output of the region.
  static constexpr int64_t kOutside = -1;

  Id buffer;
  DType dtype;
  int64_t size;
  int64_t start;  // in the frame, in bytes
};

struct TreeNode {
  std::shared_ptr<const Segment> segment;
  std::vector<Slot> operands;
  std::vector<Slot> results;  // at a leaf the outputs; elsewhere they end with the value to compare
  // What the value that its parent compares must be, for a call to come here.
  std::span<const std::byte> condition;
  std::vector<TreeNode> children;

  const Path& path() const { return *segment->stretch().path; }
};

class PathTree {
 public:
  PathTree(std::shared_ptr<const Path> only, const Passes& passes);

  // Whether a new path does the same as the nearest of these until they part at a check.
  bool fits(const Path& path) const;
  // With a path that fits. Both trees share the plans that it leaves alone.
  std::shared_ptr<const PathTree> with(std::shared_ptr<const Path> path) const;

  const TreeNode& root() const { return root_; }
  const std::vector<std::shared_ptr<const Path>>& paths() const { return paths_; }
  int64_t frame_bytes() const { return frame_bytes_; }
  // Of the mean path.
  int64_t work() const;
  bool needs_host() const;

 private:
  class Builder;

  std::vector<std::shared_ptr<const Path>> paths_;
  Passes passes_;
  TreeNode root_;
  int64_t frame_bytes_ = 0;
};

}  // namespace finegrad::region
