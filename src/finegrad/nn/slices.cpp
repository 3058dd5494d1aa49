#include "finegrad/nn/slices.h"

#include <numeric>
#include <string_view>
#include <unordered_set>

#include "finegrad/kernels/threads.h"
#include "finegrad/ops/decisions.h"
#include "finegrad/trace/recorder.h"

namespace finegrad {
namespace {

// Past these, starting again and tracing cost more than threads save.
constexpr int kMostRounds = 8;
constexpr size_t kSlicesPerTraced = 4;
constexpr size_t kAlwaysTraced = 8;

using Paths = std::unordered_set<uint64_t>;

// Not a std::exception, so that the user's handlers let it pass.
struct UnknownPath {};

// Follows one run of a slice on this thread, in the modes of the caller.
class Follower : public Decisions {
 public:
  Follower(uint64_t start, Modes callers)
      : path_(start),
        outer_(std::exchange(decisions, this)),
        own_modes_(std::exchange(modes, callers)) {}
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;
  ~Follower() override {
    decisions = outer_;
    modes = own_modes_;
  }

  uint64_t path() const { return path_; }

 protected:
  void extend(const Array& values) {
    const int64_t width = size_of(values.dtype);
    for_each_offset(values.layout->sizes, values.layout->strides, 0, [&](int64_t at) {
      const std::string_view bytes(reinterpret_cast<const char*>(values.data) + at * width, width);
      path_ = hash_of(path_, std::hash<std::string_view>()(bytes));
    });
  }

 private:
  uint64_t path_;
  Decisions* outer_;
  Modes own_modes_;
};

class Explorer final : public Follower {
 public:
  Explorer(uint64_t start, Paths& known) : Follower(start, modes), known_(known) {
    known.insert(start);
  }
  void read(const Array& values) override {
    extend(values);
    known_.insert(path());
  }
  void view(const Storage& storage) override {
    if (recorder == &trace_) trace_.buffer_of(storage);
  }
  bool reached_outside() const { return !trace_.refusal().empty(); }

 private:
  Paths& known_;
  Recorder trace_;
};

class Retracer final : public Follower {
 public:
  Retracer(uint64_t start, Modes callers, const Paths& known)
      : Follower(start, callers), known_(known) {}
  void read(const Array& values) override {
    if (!is_lost()) extend(values);
    if (is_lost()) throw UnknownPath();
  }
  void view(const Storage& /*storage*/) override {}
  bool is_lost() const { return !known_.contains(path()); }

 private:
  const Paths& known_;
};

class Rounds {
 public:
  Rounds(std::span<uint64_t> paths, int threads, const SliceTask& task)
      : paths_(paths),
        threads_(threads),
        task_(task),
        allowance_(std::max(kAlwaysTraced, paths.size() / kSlicesPerTraced)),
        pending_(paths.size()) {
    std::iota(pending_.begin(), pending_.end(), 0);
    for (const uint64_t path : paths) slices_.push_back({path, false, nullptr});
  }

  std::optional<std::vector<int64_t>> run() {
    for (int round = 0; !pending_.empty(); ++round) {
      if (round == kMostRounds || !explore()) return unfinished();
      retrace();
    }
    if (error_) std::rethrow_exception(error_);
    return std::nullopt;
  }

 private:
  struct Slice {
    uint64_t reached;  // where it was last stopped
    bool is_done;
    std::exception_ptr error;
  };

  // Returns false if the slice threw an exception of its own.
  bool attempt(int64_t slice, int part, const Follower& follower) {
    try {
      task_(slice, part);
      paths_[slice] = follower.path();
      slices_[slice].is_done = true;
    } catch (const UnknownPath&) {
      slices_[slice].reached = follower.path();
    } catch (...) {
      slices_[slice].error = std::current_exception();
    }
    return !slices_[slice].error;
  }

  // Traces a slice for each unknown path. Returns whether threads may go on.
  bool explore() {
    Paths unknown;
    for (const int64_t slice : pending_) {
      if (!known_.contains(slices_[slice].reached)) unknown.insert(slices_[slice].reached);
    }
    if (unknown.size() > allowance_) return false;
    allowance_ -= unknown.size();
    for (const int64_t slice : pending_) {
      if (known_.contains(slices_[slice].reached)) continue;
      const Explorer explorer(paths_[slice], known_);
      const bool goes_on = attempt(slice, 0, explorer);
      if (explorer.reached_outside()) return false;
      if (!goes_on) break;
    }
    settle();
    return true;
  }

  void retrace() {
    const Modes callers = modes;
    const int64_t count = std::ssize(pending_);
    const int64_t parts = std::min<int64_t>(threads_, count);
    if (parts == 0) return;
    kernels::parallel_for(parts, threads_, [&](int64_t part, int64_t end) {
      for (int64_t i = part * count / parts; i < end * count / parts; ++i) {
        const Retracer retracer(paths_[pending_[i]], callers, known_);
        if (!retracer.is_lost() && !attempt(pending_[i], static_cast<int>(part), retracer)) return;
      }
    });
    settle();
  }

  // Only the slices before one that threw still matter.
  void settle() {
    const auto threw = [&](int64_t slice) { return slices_[slice].error != nullptr; };
    const auto first = std::ranges::find_if(pending_, threw);
    if (first != pending_.end()) error_ = slices_[*first].error;
    pending_.erase(first, pending_.end());
    std::erase_if(pending_, [&](int64_t slice) { return slices_[slice].is_done; });
  }

  std::vector<int64_t> unfinished() const {
    std::vector<int64_t> left;
    for (int64_t slice = 0; slice < std::ssize(slices_); ++slice) {
      if (!slices_[slice].is_done) left.push_back(slice);
    }
    return left;
  }

  std::span<uint64_t> paths_;
  int threads_;
  const SliceTask& task_;
  size_t allowance_;  // of slices that may still be traced
  std::vector<int64_t> pending_;
  std::vector<Slice> slices_;
  Paths known_;
  std::exception_ptr error_;
};

}  // namespace

void confirm_slice() {
  const auto* retracer = dynamic_cast<const Retracer*>(decisions);
  if (retracer != nullptr && retracer->is_lost()) throw UnknownPath();
}

std::optional<std::vector<int64_t>> run_slices(std::span<uint64_t> paths, int threads,
                                               const SliceTask& task) {
  return Rounds(paths, threads, task).run();
}

}  // namespace finegrad
