#include "finegrad/jit/tape_image.h"

#include "finegrad/autograd/history.h"

namespace finegrad {

TapeImage::TapeImage(std::span<const Tensor> outputs, std::span<const Ref<Node>> sources,
                     uint64_t horizon, Recorder& traced) {
  const History history(outputs, horizon);
  std::vector<Id> numbers(history.entries().size(), kNoId);
  for (Id i = 0; i < sources.size(); ++i) numbers[history.find(sources[i].get())] = i;

  IdTable buffer_ids;
  const auto slot_of = [&](const Storage& storage) {
    const Id buffer = traced.buffer_of(storage);
    return buffer_ids.intern_in(buffers_, hash_of(buffer), buffer);
  };
  const auto link = [&](Id target, const Layout& layout, int64_t offset,
                        const Lineage& lineage = {}) {
    if (!layout->shift.amount) return Link{target, kNoId, layout, offset, lineage};
    return Link{target, slot_of(*layout->shift.amount), Layout(layout->sizes, layout->strides),
                offset - layout->shift.value(), lineage};
  };
  const auto number_of = [&](const Ref<Node>& node) {
    return node ? numbers[history.find(node.get())] : kNoId;
  };

  records_.reserve(numbers.size());
  for (const int32_t position : history.sequence()) {
    Node* node = history.entries()[position].node;
    Id& number = numbers[position];
    if (number != kNoId) continue;
    if (node->order < horizon) {
      traced.refuse("its result has the history of a tensor that is not one of its inputs");
      return;
    }
    number = static_cast<Id>(sources.size() + records_.size());
    // A leaf that the call made is asked for by nobody, and needs no payload.
    const bool custom = node->payload() != nullptr && !node->is_leaf();
    has_custom_functions_ = has_custom_functions_ || custom;
    records_.push_back({node->rule, node->edge_count, node->saved_count, node->site, node->dtype,
                        node->code, node->reads, node->released, node->size,
                        link(kNoId, node->layout, node->offset),
                        custom ? node->extras->payload : nullptr});
    for (const Edge& edge : node->edges()) {
      links_.push_back(link(number_of(edge.node), edge.layout, edge.offset, edge.lineage));
    }
    for (const Saved& saved : node->saved()) {
      links_.push_back(saved.storage ? link(slot_of(*saved.storage), saved.layout, saved.offset)
                                     : Link{});
    }
  }
  for (const Tensor& output : outputs) outputs_.push_back(number_of(output.root().node));
}

void TapeImage::replace_payloads(
    const std::function<std::shared_ptr<Payload>(const Payload&)>& replace) {
  for (Record& record : records_) {
    if (record.payload) record.payload = replace(*record.payload);
  }
}

std::vector<Ref<Node>> TapeImage::rebuild(std::span<const Ref<Node>> sources,
                                          std::span<const Ref<Storage>> values) const {
  const auto place = [&](const Link& link) {
    if (link.shift == kNoId) return std::pair(link.layout, link.offset);
    const Shift shift{values[link.shift]};
    return std::pair(Layout(link.layout->sizes, link.layout->strides, shift),
                     link.offset + shift.value());
  };
  std::vector<Ref<Node>> nodes(sources.begin(), sources.end());
  nodes.reserve(sources.size() + records_.size());
  const Link* next = links_.data();
  for (const Record& record : records_) {
    Node& node =
        *nodes.emplace_back(Node::make(*record.rule, record.edge_count, record.saved_count));
    node.site = record.site;
    node.dtype = record.dtype;
    node.code = record.code;
    node.reads = record.reads;
    node.released = record.released;
    node.size = record.size;
    std::tie(node.layout, node.offset) = place(record.own);
    if (record.payload) node.extend().payload = record.payload;
    for (Edge& edge : node.edges()) {
      const Link& link = *next++;
      if (link.target != kNoId) edge.node = nodes[link.target];
      std::tie(edge.layout, edge.offset) = place(link);
      edge.lineage = link.lineage;
    }
    for (Saved& saved : node.saved()) {
      const Link& link = *next++;
      if (link.target == kNoId) continue;
      const auto [layout, offset] = place(link);
      saved.hold(values[link.target].get(), layout, offset);
    }
  }
  std::vector<Ref<Node>> outputs;
  outputs.reserve(outputs_.size());
  for (const Id output : outputs_) outputs.push_back(nodes[output]);
  return outputs;
}

}  // namespace finegrad
