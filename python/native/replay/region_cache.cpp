// A region's first call takes a census, and its second is recorded. Paths are added by calls that
// are not being traced: adding one gives up the trace around it.
#include "native/replay/region_cache.h"

#include "finegrad/tensor/flag.h"
#include "native/call/placement.h"
#include "native/replay/lazy_recording.h"
#include "native/tensor/python_api.h"

namespace finegrad::python {
namespace {

constexpr size_t kMostRegions = 256;
constexpr size_t kMostStates = 8;
// Beyond these, each recording must have been paid for by a hit, and each hit pays for a few
// misses.
constexpr int64_t kFreeRecordings = 12;
constexpr int64_t kFreeMisses = 64;
constexpr int64_t kMissesPerHit = 2;
constexpr int kMostRestarts = 32;

Reason endless() {
  return because("its calls keep taking new paths", "Use `torch.where` for an `if`.");
}

bool is_being_traced() { return recorder != nullptr && recorder->refusal().empty(); }

// Functions are made anew, and methods bound anew, for each call.
nb::handle identity_of(nb::handle owner) {
  PyObject* object = owner.ptr();
  if (PyMethod_Check(object)) object = PyMethod_GET_FUNCTION(object);
  if (PyFunction_Check(object)) return original_code(PyFunction_GET_CODE(object));
  return PyType_Check(object) ? object : nb::handle(object).type();
}

}  // namespace

class RegionCache::Entry final : public RegionRunner {
 public:
  Entry(nb::handle identity, const Passes& passes)
      : identity_(nb::borrow(identity)), passes_(passes) {}

  template <class F>
  bool any(F property) const {
    return std::ranges::any_of(
        states_, [&](const auto& state) { return std::invoke(property, state->paths()); });
  }

  bool is_worth_trying(bool expects_a_plan) const {
    // A recursion is written out in the path of its outermost call.
    if (is_closed_ || is_learning_) return false;
    if (is_being_traced()) return any(&region::Region::suits_a_plan);
    return expects_a_plan || states_.empty() || any(&region::Region::pays_alone);
  }

  nb::object run(const nb::object& roots, const Body& body) override {
    const std::shared_ptr<const Census> census = census_;
    std::shared_ptr<GuardedRegion> state;
    std::optional<GuardedRegion::Match> match;
    for (size_t i = 0; i < states_.size() && !match; ++i)
      match = (state = states_[i])->match(roots);
    if (is_being_traced() && !(match && state->paths().suits_a_plan())) return body();
    if (nb::object result = match ? state->replay(*match) : nb::object()) {
      ++hits_;
      CensusTaker::include(census);
      return result;
    }
    if (++misses_ > kFreeMisses + kMissesPerHit * hits_) {
      close(has_overlaps_ ? because("its inputs overlap, or one is expanded", "Pass a clone.")
            : match       ? endless()
                          : because("its shapes or its Python values keep changing"));
    }
    if (is_closed_ || is_learning_ || recordings_ >= kFreeRecordings + hits_) return body();
    const Flag learning(is_learning_);
    if (!census) return take_census(body);
    if (match && !is_lazy_ && LazyRecording::could_help(*census)) {
      is_lazy_ = true;
      states_.clear();
      match.reset();
    }
    if (!match) return start_state(*census, roots, body);
    return state->paths().is_full() ? body() : record(state, *match, *census, body);
  }

  const Census* census() const { return census_.get(); }

  nb::object report(Kind kind) const {
    size_t paths = 0;
    for (const auto& state : states_) paths += state->paths().path_count();
    if (paths == 0 && !reason_) return nb::none();
    const char* name = PyCode_Check(identity_.ptr()) ? "co_name" : "__name__";
    const char* ending = kind == Kind::Nested    ? ""
                         : kind == Kind::Forward ? ".forward"
                                                 : ".backward";
    const std::string reason = reason_ ? reason_->cause + ". " + reason_->remedy : "";
    return nb::make_tuple(identity_.attr(name) + nb::str(ending), paths, hits_,
                          reason_ ? nb::str(reason.c_str()).attr("strip")() : nb::none());
  }

  int traverse(visitproc visit, void* argument) const {
    int status = visit(identity_.ptr(), argument);
    for (const auto& state : states_) {
      if (status == 0) status = state->traverse(visit, argument);
    }
    return status;
  }

 private:
  nb::object take_census(const Body& body) {
    LazyNumbers::stop();
    CensusTaker taker;
    nb::object result = body();
    if (const std::shared_ptr<Census> ran = taker.finish()) {
      learn_lines(ran);
    } else {
      close(census_cut_short());
    }
    return result;
  }

  // A guard covers only what its census can reach, so those so far are of no use for these lines.
  void learn_lines(const std::shared_ptr<Census>& ran) {
    if (census_ && census_->covers(*ran)) return;
    if (census_) ran->add(*census_);
    census_ = ran;
    states_.clear();
  }

  nb::object start_state(const Census& census, const nb::object& roots, const Body& body) {
    LazyNumbers::stop();
    ++recordings_;
    const GuardedRegion::Made made = GuardedRegion::make(census, roots, passes_);
    if (made.region) return record(made.region, made.match, census, body);
    close(made.refusal);
    return body();
  }

  nb::object record(const std::shared_ptr<GuardedRegion>& state, const GuardedRegion::Match& match,
                    const Census& census, const Body& body) {
    if (!region::are_apart(match.inputs)) {
      has_overlaps_ = states_.empty();
      return body();
    }
    has_overlaps_ = false;
    LazyNumbers::stop();
    const bool is_new = state->paths().path_count() == 0;
    if (!is_new) ++recordings_;
    GuardedRegion::Recorded recorded = state->record(match, census, is_lazy_, body);
    const region::Region& paths = state->paths();
    if (recorded.refusal) {
      close(recorded.refusal);
    } else if (recorded.unforeseen) {
      learn_lines(recorded.unforeseen);
    } else if (paths.is_too_wide() && paths.has_checks()) {
      close(
          because("its inputs are large for its few ops, and each call would give them a gradient",
                  "Pass in only the rows that a call uses, or use `torch.where` for an `if`."));
    } else if (recorded.is_outdated) {
      std::erase(states_, state);
      if (++restarts_ == kMostRestarts) close(endless());
    } else if (is_new && paths.path_count() > 0 && &census == census_.get()) {
      if (states_.size() == kMostStates) states_.pop_back();
      states_.insert(states_.begin(), state);
      const auto is_of_use = [](const region::Region& x) {
        return x.has_checks() || x.suits_a_plan() || x.pays_alone();
      };
      if (!any(is_of_use)) close(nullptr);
    }
    return std::move(recorded.result);
  }

  void close(Reason reason) {
    is_closed_ = true;
    reason_ = std::move(reason);
    states_.clear();
  }

  nb::object identity_;
  Passes passes_;
  std::shared_ptr<const Census> census_;
  std::vector<std::shared_ptr<GuardedRegion>> states_;  // each guards what `census_` can reach
  int64_t hits_ = 0;
  int64_t misses_ = 0;
  int64_t recordings_ = 0;
  int restarts_ = 0;
  bool is_learning_ = false;
  bool has_overlaps_ = false;  // they have kept it from having any path
  bool is_lazy_ = false;
  bool is_closed_ = false;
  Reason reason_;  // null if it was closed for being short and straight
};

std::shared_ptr<RegionRunner> RegionCache::find(nb::handle owner, Kind kind) {
  const nb::handle identity = identity_of(owner);
  // A path does not know which of its tensors PyTorch would keep on the CPU.
  const Placement* placement = current_placement();
  if (placement != nullptr && placement->is_mixed()) return nullptr;
  const std::pair key(std::pair(identity.ptr(), placement != nullptr), kind);
  auto entry = entries_.find(key);
  if (entry == entries_.end()) {
    if (entries_.size() == kMostRegions) return nullptr;
    entry = entries_.emplace(key, std::make_shared<Entry>(identity, passes_)).first;
  }
  const bool is_tried = entry->second->is_worth_trying(expects_a_plan_) &&
                        Call::current() != nullptr && CensusTaker::can_nest();
  return is_tried ? entry->second : nullptr;
}

bool RegionCache::may_grow() const {
  return std::ranges::any_of(entries_, [](const auto& entry) {
    return entry.first.second != Kind::Backward && entry.second->any(&region::Region::has_checks);
  });
}

void RegionCache::add_lines_to(Census& census) const {
  for (const auto& [key, entry] : entries_) {
    if (key.second != Kind::Backward && entry->any(&region::Region::suits_a_plan)) {
      census.add(*entry->census());
    }
  }
}

nb::list RegionCache::report() const {
  nb::list accounts;
  for (const auto& [key, entry] : entries_) {
    if (const nb::object account = entry->report(key.second); !account.is_none()) {
      accounts.append(account);
    }
  }
  accounts.attr("sort")(nb::arg("key") = nb::module_::import_("operator").attr("itemgetter")(0));
  return accounts;
}

int RegionCache::traverse(visitproc visit, void* argument) const {
  for (const auto& [key, entry] : entries_) {
    if (const int status = entry->traverse(visit, argument)) return status;
  }
  return 0;
}

}  // namespace finegrad::python
