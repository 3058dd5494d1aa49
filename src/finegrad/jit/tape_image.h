// The tape that a traced call left, without its values. With the values that a replay saved, it
// gives the tape that an eager call would have left.
#pragma once

#include <functional>
#include <vector>

#include "finegrad/tape/tensor.h"
#include "finegrad/trace/recorder.h"

namespace finegrad {

class TapeImage {
 public:
  // `sources` are the nodes of the inputs, which are older than `horizon`.
  TapeImage(std::span<const Tensor> outputs, std::span<const Ref<Node>> sources, uint64_t horizon,
            Recorder& traced);

  // The trace's buffers that the tape saved or takes offsets from.
  const std::vector<Id>& buffers() const { return buffers_; }
  bool has_custom_functions() const { return has_custom_functions_; }

  // Gives each custom function's node `replace(payload)` as its payload.
  void replace_payloads(const std::function<std::shared_ptr<Payload>(const Payload&)>& replace);

  // The outputs' nodes. `values` has a storage for each of `buffers`.
  std::vector<Ref<Node>> rebuild(std::span<const Ref<Node>> sources,
                                 std::span<const Ref<Storage>> values) const;

 private:
  // An edge or a saved value, without the part of its offset that a shift adds.
  struct Link {
    Id target = kNoId;  // a node, counting the sources first; or a place in `buffers_`
    Id shift = kNoId;
    Layout layout;
    int64_t offset = 0;
    Lineage lineage = {};
  };
  struct Record {
    const Rule* rule;
    uint32_t edge_count, saved_count, site;
    DType dtype;
    uint8_t code, reads;
    bool released;
    int64_t size;
    Link own;
    std::shared_ptr<Payload> payload;
  };

  std::vector<Record> records_;
  std::vector<Link> links_;  // each record's edges, then its saved values
  std::vector<Id> outputs_;
  std::vector<Id> buffers_;
  bool has_custom_functions_ = false;
};

}  // namespace finegrad
