#include "finegrad/jit/jit.h"

#include "finegrad/ops/decisions.h"
#include "finegrad/ops/record.h"
#include "finegrad/ops/write.h"
#include "finegrad/tensor/flag.h"

namespace finegrad {
namespace {

constexpr size_t kMostEntries = 16;

void append(std::string& key, int64_t number) {
  key.append(reinterpret_cast<const char*>(&number), sizeof number);
}

std::string key_of(std::span<const Tensor> arguments, std::string key) {
  append(key, 2 * static_cast<int64_t>(modes.default_float) + (modes.grad_enabled ? 1 : 0));
  for (const Tensor& argument : arguments) {
    append(key, 2 * static_cast<int64_t>(argument.dtype()) + (argument.requires_grad() ? 1 : 0));
    append(key, argument.rank());
    for (const int64_t size : argument.shape()) append(key, size);
    for (const int64_t stride : argument.strides()) append(key, stride);
  }
  return key;
}

// A plan is recorded on dense copies, and replayed on arguments laid out like them. Both keep their
// history whatever the mode.
std::vector<Tensor> densified(std::span<const Tensor> arguments, bool always_copy) {
  const GradMode keep_history(true);
  std::vector<Tensor> dense;
  for (const Tensor& x : arguments)
    dense.push_back(x.layout()->dense && !always_copy ? x : clone(x));
  return dense;
}

std::vector<uint32_t> versions_of(std::span<const Tensor> tensors) {
  std::vector<uint32_t> versions;
  for (const Tensor& x : tensors) versions.push_back(x.storage().version);
  return versions;
}

std::string_view objection(std::span<const Tensor> arguments, const std::vector<uint32_t>& versions,
                           std::span<const Tensor> results) {
  if (versions != versions_of(arguments)) return "it writes to an argument";
  for (const Tensor& result : results) {
    if (!result.defined()) return "it returns an undefined tensor";
    const auto shares = [&](const Tensor& x) { return &x.storage() == &result.storage(); };
    if (std::ranges::any_of(arguments, shares)) return "it returns a view of an argument";
  }
  return {};
}

}  // namespace

std::vector<Tensor> PlanCache::first_call(Entry& entry, std::span<const Tensor> arguments,
                                          const Body& body) {
  reason_ = "it is the first call with such arguments";
  const std::vector<uint32_t> versions = versions_of(arguments);
  std::vector<Tensor> results = body(arguments);
  entry.refusal = objection(arguments, versions, results);
  return results;
}

std::vector<Tensor> PlanCache::record(Entry& entry, std::span<const Tensor> arguments,
                                      const Body& body) {
  const std::vector<Tensor> copies = densified(arguments, true);
  const std::vector<uint32_t> versions = versions_of(copies);
  Recording recording(copies);
  std::vector<Tensor> results = body(copies);
  const std::string_view reason = objection(copies, versions, results);
  if (!reason.empty()) refuse_replay(reason);
  entry.plan =
      recording.finish(results, {.passes = passes_, .watch_backward = {}, .around_run = {}});
  entry.refusal = recording.refusal();
  if (!entry.plan) reason_ = entry.refusal;
  for (size_t i = 0; i < copies.size(); ++i) {
    if (copies[i].storage().version != versions[i]) assign(arguments[i], copies[i]);
  }
  return results;
}

std::vector<Tensor> PlanCache::call(std::span<const Tensor> arguments, std::string settings,
                                    const Body& body) {
  // The slices of a `map` may share this object between threads.
  if (decisions != nullptr || running_) return body(arguments);
  if (is_tracing() || !std::ranges::all_of(arguments, &Tensor::defined)) {
    reason_ = is_tracing() ? "it is part of another recording" : "an argument is undefined";
    return body(arguments);
  }
  std::string key = key_of(arguments, std::move(settings));
  const auto known = std::ranges::find(entries_, key, &Entry::key);
  const bool first = known == entries_.end();
  if (first) {
    entries_.push_front({std::move(key), {}, {}});
    if (entries_.size() > kMostEntries) entries_.pop_back();
  } else {
    entries_.splice(entries_.begin(), entries_, known);
  }
  Entry& entry = entries_.front();
  const Flag running(running_);  // a call that the body makes to itself is just part of it
  if (first) {
    try {
      return first_call(entry, arguments, body);
    } catch (...) {
      entries_.pop_front();  // only a call that ends shows whether it is safe to record on copies
      throw;
    }
  }
  if (!entry.refusal.empty() || entry.rest-- > 0) {
    reason_ = entry.refusal.empty() ? "its replays keep being abandoned" : entry.refusal;
    return body(arguments);
  }
  reason_ = "it was being recorded";
  if (!entry.plan) return record(entry, arguments, body);
  if (std::optional<std::vector<Tensor>> results = entry.plan->run(densified(arguments, false))) {
    reason_.clear();
    entry.misses = 0;
    return std::move(*results);
  }
  reason_ = entry.plan->miss();
  if (++entry.misses > 1) {
    entry.plan = nullptr;
    entry.rest = int64_t{1} << std::min<int64_t>(entry.misses, 20);
  }
  return body(arguments);
}

}  // namespace finegrad
