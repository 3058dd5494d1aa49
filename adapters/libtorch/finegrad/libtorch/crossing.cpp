#include "finegrad/libtorch/crossing.h"

#include <unordered_map>

#include "finegrad/autograd/components.h"
#include "finegrad/autograd/sweep.h"
#include "finegrad/libtorch/imports.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/write.h"
#include "finegrad/tensor/error.h"

namespace finegrad::libtorch {
namespace {

using Import = Imports::Import;
using Kind = Origin::Kind;

class ModesScope {
 public:
  explicit ModesScope(Modes given) : before_(std::exchange(modes, given)) {}
  ModesScope(const ModesScope&) = delete;
  ModesScope& operator=(const ModesScope&) = delete;
  ~ModesScope() { modes = before_; }

 private:
  Modes before_;
};

// Tells whether anything but some handles and the tape holds a storage.
class Census {
 public:
  void add(const Tensor& x) {
    if (x.defined() && ++handles_[&x.root()] == x.root().refs) ++roots_[&x.storage()];
  }
  bool accounts_for(const Storage& storage) {
    const auto [entry, is_new] = verdicts_.try_emplace(&storage);
    if (is_new) {
      uint32_t holders = roots_[&storage];
      for (const Saved* reader = storage.readers; reader != nullptr; reader = reader->next)
        ++holders;
      entry->second = holders == storage.refs;
    }
    return entry->second;
  }

 private:
  std::unordered_map<const Root*, uint32_t> handles_;
  std::unordered_map<const Storage*, uint32_t> roots_;
  std::unordered_map<const Storage*, bool> verdicts_;
};

Place place_of(const Tensor& x) { return {Layout(x.shape(), x.strides()), x.offset()}; }

bool same_place(const Tensor& a, const Tensor& b) {
  return a.offset() == b.offset() && a.layout() == b.layout();
}

// A tensor of which all of `views`, which have one root, are views: one of them if possible.
Tensor common_base(const Tensors& views) {
  const auto is_first = [&](const Tensor& x) { return same_place(x, views[0]); };
  if (std::ranges::all_of(views, is_first) && !views[0].layout()->may_overlap()) return views[0];
  int64_t first = INT64_MAX;
  int64_t end = 0;
  for (const Tensor& x : views) {
    if (x.numel() == 0) continue;
    first = std::min(first, x.offset());
    end = std::max(end, x.offset() + x.layout()->extent);
  }
  if (end == 0) return views[0];
  for (const Tensor& x : views) {
    if (x.layout()->covers(end - first)) return x;
  }
  return {Ref(&views[0].root()), Layout::contiguous({end - first}), first};
}

class Crossing {
 public:
  Crossing(Turns& turns, std::span<const Argument> arguments, bool records, const Part* parent)
      : turns_(turns),
        arguments_(arguments),
        records_(records),
        parent_(parent),
        horizon_(parent == nullptr ? Node::now() : 0),
        imports_(arguments, records) {
    for (const Import& import : imports_.all()) import_of_[&import.value.storage()] = &import;
  }

  Outcome run(const Body& body) {
    try {
      Tensors results = body(imports_.tensors());
      describe(results);
    } catch (...) {
      outcome_ = {};
      outputs_.clear();
      blocks_.clear();
      outcome_.error = std::current_exception();
    }
    for (const Import& import : imports_.all()) note_write(import);
    if (records_) join();
    return std::move(outcome_);
  }

 private:
  const Import* import_under(const Tensor& x) const {
    const auto found = import_of_.find(&x.storage());
    return found == import_of_.end() ? nullptr : found->second;
  }

  void describe(Tensors& results) {
    Census census;
    for (const Import& import : imports_.all()) census.add(import.value);
    for (const Tensor& x : results) census.add(x);
    if (parent_ == nullptr) check_arguments(census);
    for (const size_t i : needing_copies(results, census)) {
      const GradMode keeps_its_history(records_);
      results[i] = clone(results[i]);
    }

    outcome_.results.resize(results.size());
    std::unordered_map<const Root*, std::vector<size_t>> families;
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].defined()) families[&results[i].root()].push_back(i);
    }
    for (size_t i = 0; i < results.size(); ++i) {
      if (!results[i].defined()) continue;
      if (const Import* import = import_under(results[i])) {
        outcome_.results[i] =
            as_view({Kind::Argument, import->position}, import->value, results[i]);
      } else if (const auto& family = families[&results[i].root()]; family[0] == i) {
        add_family(results, family);
      }
    }
  }

  void check_arguments(Census& census) const {
    for (const Import& import : imports_.all()) {
      if (!census.accounts_for(import.value.storage())) {
        fail(
            "libtorch::wrap: expected the function to let go of its arguments, but it kept tensor ",
            "argument ", import.position, " or a view of it; keep a clone of its detach");
      }
      if (import.leaf && as_leaf(import.leaf.get())->grad.defined()) {
        fail(
            "libtorch::wrap: expected backward to be called on libtorch's tensors, got a call ",
            "inside the function, which cannot reach them; return the loss, or use finegrad::grad");
      }
    }
  }

  // libtorch must learn of every write to its memory, and knows only one history for each.
  std::vector<size_t> needing_copies(const Tensors& results, Census& census) const {
    std::vector<size_t> positions;
    std::unordered_map<const Storage*, const Root*> histories;
    for (size_t i = 0; i < results.size(); ++i) {
      const Tensor& x = results[i];
      if (!x.defined()) continue;
      bool fits = false;
      if (const Import* import = import_under(x)) {
        fits = (!x.requires_grad() || &x.root() == &import->value.root()) &&
               (!import->is_copy || same_place(x, import->value));
      } else if (!x.storage().lent && census.accounts_for(x.storage())) {
        fits = !x.requires_grad() ||
               histories.try_emplace(&x.storage(), &x.root()).first->second == &x.root();
      }
      if (!fits) positions.push_back(i);
    }
    return positions;
  }

  static Outcome::Result as_view(Origin origin, const Tensor& base, const Tensor& x) {
    return {origin, same_place(x, base) ? std::nullopt : std::optional(place_of(x)),
            &x.root() != &base.root()};
  }

  // The results of one root become views of one base, so that a write to one reaches the others'
  // histories.
  void add_family(const Tensors& results, const std::vector<size_t>& family) {
    Tensors views;
    for (const size_t i : family) views.push_back(results[i]);
    const Tensor base = common_base(views);
    const size_t index = add_base({Kind::Made, block_of(base.storage())}, base);
    for (const size_t i : family) {
      outcome_.results[i] = as_view({Kind::Made, index}, base, results[i]);
    }
  }

  size_t block_of(Storage& storage) {
    const auto [entry, is_new] = blocks_.try_emplace(&storage, outcome_.blocks.size());
    if (is_new) {
      outcome_.blocks.push_back(
          {turns_.adopt(Ref(&storage)), storage.data, storage.size, storage.dtype});
    }
    return entry->second;
  }

  size_t add_base(Origin memory, const Tensor& x) {
    outcome_.bases.push_back({memory, place_of(x)});
    outputs_.push_back(x);
    return outputs_.size() - 1;
  }

  void note_write(const Import& import) {
    if (!import.was_written()) return;
    Outcome::Write& write = outcome_.writes.emplace_back();
    write.argument = import.position;
    if (records_ && import.has_new_history()) {
      write.base = add_base({Kind::Argument, import.position}, import.value);
    }
  }

  void join() {
    std::unordered_map<const Node*, Origin> sources;
    for (const Import& import : imports_.all()) {
      sources[import.leaf.get()] = {Kind::Argument, import.position};
    }
    for (size_t i = 0; parent_ != nullptr && i < parent_->leaves.size(); ++i) {
      sources[parent_->leaves[i].get()] = {Kind::Parent, i};
    }
    const std::vector<Ref<Storage>> watched = watch();
    for (Component& component : components(outputs_, horizon_)) {
      Outcome::Joint joint{nullptr, component.outputs, {}};
      Part part{{}, {}, watched, std::move(component.history), parent_ != nullptr};
      for (const size_t i : component.outputs) part.outputs.push_back(outputs_[i]);
      // A leaf that the body made for itself has no one to give a gradient to.
      for (Ref<Node>& leaf : component.leaves) {
        if (leaf->order < horizon_) refuse_outside_history();
        const auto source = sources.find(leaf.get());
        if (source == sources.end()) continue;
        joint.leaves.push_back(source->second);
        part.leaves.push_back(std::move(leaf));
      }
      if (part.leaves.empty()) continue;
      joint.part = turns_.adopt(std::move(part));
      outcome_.joints.push_back(std::move(joint));
    }
  }

  void refuse_outside_history() {
    if (outcome_.error) return;
    outcome_.results.clear();
    outcome_.error = std::make_exception_ptr(
        Error("libtorch::wrap: expected every tensor that requires a gradient to be an argument, "
              "got a result that depends on one from outside; pass that one in, or detach it"));
  }

  std::vector<Ref<Storage>> watch() {
    std::vector<Ref<Storage>> watched;
    const auto add = [&](Storage& storage, Origin origin) {
      if (storage.readers == nullptr) return;
      watched.emplace_back(&storage);
      outcome_.watched.push_back(origin);
    };
    for (const Import& import : imports_.all()) {
      if (import.is_copy) continue;
      if (!arguments_[import.position].has_version) protect_saved(import.value.storage());
      add(import.value.storage(), {Kind::Argument, import.position});
    }
    for (const auto& [storage, index] : blocks_) add(*storage, {Kind::Made, index});
    for (size_t i = 0; parent_ != nullptr && i < parent_->watched.size(); ++i) {
      add(*parent_->watched[i], {Kind::Parent, i});
    }
    return watched;
  }

  Turns& turns_;
  std::span<const Argument> arguments_;
  bool records_;
  const Part* parent_;
  uint64_t horizon_;  // older nodes are not the call's
  Imports imports_;
  std::unordered_map<const Storage*, const Import*> import_of_;
  std::unordered_map<Storage*, size_t> blocks_;
  Tensors outputs_;  // one for each base
  Outcome outcome_;
};

}  // namespace

Outcome cross(Turns& turns, std::span<const Argument> arguments, Modes callers, const Body& body,
              const Part* parent) {
  const Turns::Turn turn(turns);
  const ModesScope scope(callers);
  return Crossing(turns, arguments, callers.grad_enabled, parent).run(body);
}

bool Part::reads(size_t position, std::span<const Tensor> seeds) {
  history.reset();
  Tensors seeded;
  for (size_t i = 0; i < seeds.size(); ++i) {
    if (seeds[i].defined()) seeded.push_back(outputs[i]);
  }
  const History behind(seeded);
  return std::ranges::any_of(behind.entries(), [&](const History::Entry& entry) {
    return std::ranges::count(entry.node->saved(), watched[position], &Saved::storage) > 0;
  });
}

Tensors Part::sweep(std::span<const Tensor> seeds, const std::vector<bool>& asked, bool keep) {
  is_shared = is_shared || modes.grad_enabled;
  std::vector<Ref<Node>> wanted;
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (asked[i]) wanted.push_back(leaves[i]);
  }
  // A history that another has since met no longer finds its nodes.
  const auto is_found = [&](const Ref<Node>& node) { return history->find(node.get()) >= 0; };
  if (history && !(is_found(outputs[0].root().node) && std::ranges::all_of(wanted, is_found))) {
    history.reset();
  }
  const std::vector<Edge> edges = whole_leaves(wanted);
  const GradOptions options{keep || is_shared, modes.grad_enabled};
  Tensors found = Sweep(outputs, edges, options, std::exchange(history, {})).run(seeds);

  // libtorch adds to a gradient in place, and may keep it as long as a parameter lives.
  Tensors gradients(leaves.size());
  for (size_t i = 0, next = 0; i < leaves.size(); ++i) {
    if (!asked[i]) continue;
    Tensor& x = gradients[i] = std::move(found[next++]);
    if (x.defined() && !(is_exclusive(x.root()) && x.layout()->dense)) x = clone(x);
  }
  return gradients;
}

}  // namespace finegrad::libtorch
