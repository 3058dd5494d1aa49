// `Builder::build` is the reading order: it checks the graph, gives each unit a level and a row,
// lists the links that each row reads, cuts the rows into groups and stages, and turns the links
// around.
#include "finegrad/dag/wiring.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "finegrad/tensor/error.h"

namespace finegrad::dag {
namespace {

using Numbers = std::vector<int32_t>;

// In edges. A level with this much work may pay for threads, and is cut into groups for them.
constexpr int64_t kWideLevel = 16384;
constexpr int64_t kGroupWork = 1024;
// What a unit costs besides its edges, in edges.
constexpr int64_t kUnitWork = 8;
constexpr int32_t kDegreesToldApart = 256;
constexpr size_t kLongestCycleShown = 24;

bool reads_total(Activation activation) {
  enum Reads : uint8_t { Result, Total };
  constexpr Reads kReads[] = {
#define FINEGRAD_ACTIVATION(Enum, name, reads, ...) reads,
#include "finegrad/kernels/activation_table.inc"
  };
  return kReads[static_cast<int>(activation)] == Total;
}

// Items in the order of their keys, and otherwise as they came.
struct Buckets {
  Numbers first;  // by key, with one more for the end
  Numbers items;

  std::span<const int32_t> operator[](int64_t key) const {
    return std::span(items).subspan(first[key], first[key + 1] - first[key]);
  }
};

template <class Key>
Buckets sort_by(const Numbers& items, int64_t key_count, const Key& key) {
  Buckets sorted{Numbers(key_count + 2), Numbers(items.size())};
  for (const int32_t item : items) ++sorted.first[key(item) + 2];
  std::partial_sum(sorted.first.begin(), sorted.first.end(), sorted.first.begin());
  for (const int32_t item : items) sorted.items[sorted.first[key(item) + 1]++] = item;
  sorted.first.pop_back();
  return sorted;
}

Numbers numbers_below(int64_t count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

class Builder {
 public:
  Builder(Wiring& wiring, const Wiring::Namer& namer)
      : wiring_(wiring), graph_(wiring.graph), n_units_(wiring.n_units()), namer_(namer) {}

  void build() {
    check_units();
    check_edges();
    incoming_ = sort_by(numbers_below(wiring_.n_edges()), n_units_,
                        [&](int32_t edge) { return graph_.edges[edge].target; });
    for (const int32_t edge : incoming_.items) {
      source_of_.push_back(static_cast<int32_t>(graph_.edges[edge].source));
    }
    check_repeats();
    find_levels();
    order_rows();
    link_sources();
    form_stages();
    link_readers();
  }

 private:
  static constexpr int32_t kUnseen = -1;
  static constexpr int32_t kOnPath = -2;

  std::string name(int64_t unit) const { return namer_ ? namer_(unit) : std::to_string(unit); }
  std::string name(const Edge& edge) const {
    return '(' + name(edge.source) + ", " + name(edge.target) + ')';
  }
  int32_t degree(int32_t unit) const { return incoming_.first[unit + 1] - incoming_.first[unit]; }
  bool is_output(int64_t unit) const { return unit >= n_units_ - graph_.n_outputs; }

  void check_units() {
    count_units(graph_.n_inputs, graph_.n_outputs, {}, n_units_);
    std::fill_n(graph_.units.begin(), graph_.n_inputs, Unit{});
    for (int64_t unit = 0; unit < n_units_; ++unit) {
      if (std::isfinite(graph_.units[unit].response)) continue;
      fail<ValueError>("DagNet: expected a finite response, got ", graph_.units[unit].response,
                       " for unit ", name(unit), ".");
    }
  }

  void check_edges() const {
    if (wiring_.n_edges() > kMostEdges) {
      fail<ValueError>("DagNet: expected at most ", kMostEdges, " edges, got ", wiring_.n_edges());
    }
    for (const Edge& edge : graph_.edges) {
      if (std::min(edge.source, edge.target) < 0 ||
          std::max(edge.source, edge.target) >= n_units_) {
        fail<ValueError>("DagNet: the edge (", edge.source, ", ", edge.target,
                         ") is out of range: expected units from 0 to ", n_units_ - 1, ".");
      }
      if (edge.target < graph_.n_inputs) {
        fail<ValueError>("DagNet: the edge ", name(edge), " leads into an input, and the ",
                         graph_.n_inputs, " inputs read nothing. An edge is (source, target).");
      }
    }
  }

  void check_repeats() const {
    Numbers last_reader(n_units_, -1);
    for (int32_t unit = 0; unit < n_units_; ++unit) {
      for (int32_t k = incoming_.first[unit]; k < incoming_.first[unit + 1]; ++k) {
        if (std::exchange(last_reader[source_of_[k]], unit) != unit) continue;
        fail<ValueError>("DagNet: the edge ", name(Edge{source_of_[k], unit}),
                         " is a duplicate. Give it once, with the sum of its weights.");
      }
    }
  }

  // A depth-first search along sources. It starts at the outputs, and so meets first all the units
  // that they need.
  void find_levels() {
    level_.assign(n_units_, kUnseen);
    std::fill_n(level_.begin(), graph_.n_inputs, 0);
    Numbers next_link = incoming_.first;
    for (int64_t unit = n_units_ - graph_.n_outputs; unit < n_units_; ++unit) {
      search(static_cast<int32_t>(unit), next_link);
    }
    const Numbers needed = level_;
    first_spare_level_ = std::ranges::max(level_) + 1;
    for (int32_t unit = 0; unit < n_units_; ++unit) search(unit, next_link);
    for (int32_t unit = 0; unit < n_units_; ++unit) {
      if (needed[unit] == kUnseen) level_[unit] += first_spare_level_;
    }
  }

  void search(int32_t start, Numbers& next_link) {
    if (level_[start] != kUnseen) return;
    path_.assign(1, start);
    while (!path_.empty()) {
      const int32_t unit = path_.back();
      level_[unit] = kOnPath;
      if (next_link[unit] < incoming_.first[unit + 1]) {
        const int32_t source = source_of_[next_link[unit]++];
        if (level_[source] == kOnPath) report_cycle(source);
        if (level_[source] == kUnseen) path_.push_back(source);
        continue;
      }
      int32_t deepest = 0;
      for (int32_t k = incoming_.first[unit]; k < incoming_.first[unit + 1]; ++k) {
        deepest = std::max(deepest, level_[source_of_[k]]);
      }
      level_[unit] = deepest + 1;
      path_.pop_back();
    }
  }

  [[noreturn]] void report_cycle(int32_t met) const {
    Numbers cycle(path_.rbegin(), std::find(path_.rbegin(), path_.rend(), met) + 1);
    std::rotate(cycle.begin(), std::ranges::min_element(cycle), cycle.end());
    std::string text;
    for (size_t i = 0; i < std::min(cycle.size(), kLongestCycleShown); ++i) {
      text += name(cycle[i]) + " -> ";
    }
    if (cycle.size() > kLongestCycleShown) {
      text += "(" + std::to_string(cycle.size() - kLongestCycleShown) + " more) -> ";
    }
    fail<ValueError>("DagNet: expected a feed-forward network, got the cycle ", text,
                     name(cycle[0]), ". Remove one of its edges.");
  }

  Aggregation aggregation_of(int32_t unit) const {
    const Aggregation how = graph_.units[unit].aggregation;
    const bool chooses = how != Aggregation::Product && how != Aggregation::Mean;
    return how == Aggregation::Mean || (chooses && degree(unit) == 0) ? Aggregation::Sum : how;
  }

  double gain_of(int32_t unit) const {
    const Unit& given = graph_.units[unit];
    return given.response /
           (given.aggregation == Aggregation::Mean ? std::max(degree(unit), 1) : 1);
  }

  // Units of one level and kind may share a group.
  static constexpr int64_t kKinds = kernels::kActivationCount * 32;
  static_assert(std::size(kernels::kAggregationNames) * 4 <= 32);
  int64_t kind_of(int32_t unit) const {
    return static_cast<int>(graph_.units[unit].activation) * 32 +
           static_cast<int>(aggregation_of(unit)) * 4 + (gain_of(unit) != 1 ? 2 : 0) +
           (is_output(unit) ? 1 : 0);
  }

  // Neighbours of equal degree make the end of the loop over links predictable.
  void order_rows() {
    Numbers order = sort_by(numbers_below(n_units_), kDegreesToldApart, [&](int32_t unit) {
                      return std::min(degree(unit), kDegreesToldApart - 1);
                    }).items;
    order = sort_by(order, kKinds, [&](int32_t unit) { return kind_of(unit); }).items;
    wiring_.unit_of = sort_by(order, std::ranges::max(level_) + 1, [&](int32_t unit) {
                        return level_[unit];
                      }).items;
    wiring_.row_of.resize(n_units_);
    for (int32_t row = 0; row < n_units_; ++row) {
      wiring_.row_of[wiring_.unit_of[row]] = row;
      wiring_.levels.push_back(level_[wiring_.unit_of[row]]);
      wiring_.gains.push_back(gain_of(wiring_.unit_of[row]));
    }
  }

  void link_sources() {
    LinkTable& sources = wiring_.sources;
    sources.rows.reserve(wiring_.n_edges());
    sources.edges.reserve(wiring_.n_edges());
    sources.first.assign(1, 0);
    for (const int32_t unit : wiring_.unit_of) {
      for (int32_t k = incoming_.first[unit]; k < incoming_.first[unit + 1]; ++k) {
        sources.rows.push_back(wiring_.row_of[source_of_[k]]);
        sources.edges.push_back(incoming_.items[k]);
      }
      sources.first.push_back(static_cast<int32_t>(sources.rows.size()));
    }
    by_source_ = sort_by(numbers_below(wiring_.n_edges()), n_units_,
                         [&](int32_t link) { return sources.rows[link]; });
  }

  // The mean of both passes: one follows the edges into these rows, and the other those out of
  // them.
  int64_t work_between(int32_t row, int32_t end) const {
    const auto links = [&](const Numbers& first) { return int64_t{first[end]} - first[row]; };
    return (links(wiring_.sources.first) + links(by_source_.first)) / 2 + (end - row) * kUnitWork;
  }

  int32_t end_of_level(int32_t row) const {
    const Numbers& levels = wiring_.levels;
    const auto is_later = [&](int32_t level) { return level != levels[row]; };
    return static_cast<int32_t>(std::find_if(levels.begin() + row, levels.end(), is_later) -
                                levels.begin());
  }

  // The longest that starts at `row` and ends by `limit`.
  Group group_at(int32_t row, int32_t limit, bool is_wide) {
    const Numbers& first = wiring_.sources.first;
    const int32_t unit = wiring_.unit_of[row];
    const bool is_plain = aggregation_of(unit) == Aggregation::Sum && gain_of(unit) == 1;
    int32_t end = row + 1;
    while (end < limit && kind_of(wiring_.unit_of[end]) == kind_of(unit) &&
           (is_plain || wiring_.levels[end] == wiring_.levels[row]) &&
           (!is_wide || work_between(row, end) < kGroupWork)) {
      ++end;
    }
    Group group{
        row, end - row, graph_.units[unit].activation, aggregation_of(unit), is_output(unit),
        row, row};
    const auto take = [](int64_t& rows, int64_t count) {
      return static_cast<int32_t>(std::exchange(rows, rows + count));
    };
    if (reads_total(group.activation)) group.total_row = take(wiring_.value_rows, group.count);
    if (group.aggregation != Aggregation::Sum) {
      group.term_row = take(wiring_.grad_rows, first[end] - first[row]);
    } else if (gain_of(unit) != 1) {
      group.term_row = take(wiring_.grad_rows, group.count);
    }
    return group;
  }

  void add_stage(int32_t row, int32_t end, bool is_wide) {
    std::vector<Group>& groups = wiring_.groups;
    const auto first_group = static_cast<int32_t>(groups.size());
    for (int32_t next = row; next < end; next += groups.back().count) {
      groups.push_back(group_at(next, end, is_wide));
    }
    wiring_.stages.push_back(
        {first_group, static_cast<int32_t>(groups.size()), is_wide, work_between(row, end)});
  }

  void add_stages(int32_t row, int32_t last) {
    int32_t narrow_from = row;
    while (row < last) {
      const int32_t start = std::exchange(row, end_of_level(row));
      if (work_between(start, row) < kWideLevel) continue;
      if (narrow_from < start) add_stage(narrow_from, start, false);
      add_stage(start, row, true);
      narrow_from = row;
    }
    if (narrow_from < last) add_stage(narrow_from, last, false);
  }

  void form_stages() {
    wiring_.value_rows = wiring_.grad_rows = n_units_;
    const auto inputs = static_cast<int32_t>(graph_.n_inputs);
    const auto needed = static_cast<int32_t>(
        std::ranges::lower_bound(wiring_.levels, first_spare_level_) - wiring_.levels.begin());
    add_stage(0, inputs, work_between(0, inputs) >= kWideLevel);
    add_stages(inputs, needed);
    wiring_.needed_stages = wiring_.stages.size();
    needed_links_ = wiring_.sources.first[needed];
    add_stages(needed, static_cast<int32_t>(n_units_));
  }

  void link_readers() {
    const LinkTable& sources = wiring_.sources;
    Numbers term_rows(wiring_.n_edges());
    for (const Group& group : wiring_.groups) {
      for (int32_t i = 0; i < group.count; ++i) {
        for (int32_t k = sources.first[group.row + i]; k < sources.first[group.row + i + 1]; ++k) {
          const bool by_link = group.aggregation != Aggregation::Sum;
          term_rows[k] = group.term_row + (by_link ? k - sources.first[group.row] : i);
        }
      }
    }
    Buckets& links = by_source_;
    LinkTable& readers = wiring_.readers;
    readers.rows.reserve(wiring_.n_edges());
    readers.edges.reserve(wiring_.n_edges());
    for (const int32_t link : links.items) {
      readers.rows.push_back(term_rows[link]);
      readers.edges.push_back(sources.edges[link]);
    }
    for (int32_t row = 0; row < n_units_; ++row) {
      const auto needed = std::ranges::lower_bound(links[row], needed_links_) - links[row].begin();
      wiring_.needed_readers_end.push_back(links.first[row] + static_cast<int32_t>(needed));
    }
    readers.first = std::move(links.first);
  }

  Wiring& wiring_;
  Graph& graph_;
  const int64_t n_units_;
  const Wiring::Namer& namer_;
  Buckets incoming_;   // edges by target
  Numbers source_of_;  // for each of those
  Buckets by_source_;  // links by the row that they read
  Numbers level_;      // by unit
  Numbers path_;
  int32_t first_spare_level_ = 0;
  int32_t needed_links_ = 0;
};

}  // namespace

Wiring::Wiring(Graph given, const Namer& name) : graph(std::move(given)) {
  Builder(*this, name).build();
}

std::vector<double> Wiring::initial_spreads() const {
  std::vector<double> spreads(n_edges());
  for (int64_t row = 0; row < n_units(); ++row) {
    const double spread = 1 / std::sqrt(std::max(sources.first[row + 1] - sources.first[row], 1));
    for (int32_t k = sources.first[row]; k < sources.first[row + 1]; ++k) {
      spreads[sources.edges[k]] = spread;
    }
  }
  return spreads;
}

}  // namespace finegrad::dag
