#include "finegrad/track/log.h"

#include <algorithm>

#include "finegrad/tensor/error.h"

namespace finegrad::track {

using What = Journal::What;

Log::Log(int64_t max_events) : max_events_(max_events) {
  if (max_events <= 0 || max_events > INT32_MAX) {
    fail<ValueError>("track: max_events must be from 1 to ", INT32_MAX, ", but is ", max_events);
  }
  intern_locked("");
}

Text Log::intern_locked(std::string_view text) {
  if (const auto known = text_ids_.find(text); known != text_ids_.end()) return known->second;
  const auto id = static_cast<Text>(journal_.texts->size());
  text_ids_.emplace(journal_.texts->emplace_back(text), id);
  return id;
}

Text Log::intern(std::string_view text) {
  const std::lock_guard lock(mutex_);
  return intern_locked(text);
}

std::string Log::text(Text id) const {
  const std::lock_guard lock(mutex_);
  return journal_.texts->at(id);
}

Id Log::add_line(const LineEvent& line) {
  const std::lock_guard lock(mutex_);
  journal_.lines.push_back(line);
  return static_cast<Id>(journal_.lines.size() - 1);
}

void Log::stop() {
  const std::lock_guard lock(mutex_);
  if (recording_.exchange(false)) journal_.end = now();
}

std::string Log::warning() const {
  const std::lock_guard lock(mutex_);
  if (!journal_.truncated) return {};
  return "track: recording stopped at the cap of " + std::to_string(max_events_) +
         " events, so the log covers only what ran before. Track less, or raise max_events.";
}

bool Log::has_room(size_t events) {
  if (!is_recording()) return false;
  const size_t total = journal_.entries.size() + journal_.tensors.size() + events;
  if (total <= static_cast<size_t>(max_events_)) return true;
  recording_ = false;
  journal_.truncated = true;
  journal_.end = now();
  return false;
}

Id Log::find(const void* key) const {
  const std::lock_guard lock(mutex_);
  const auto known = live_.find(key);
  return known == live_.end() ? kNone : known->second;
}

Id Log::add_tensor(const void* key, TensorEvent tensor) {
  const std::lock_guard lock(mutex_);
  if (!has_room(1)) return kNone;
  journal_.tensors.push_back({std::move(tensor)});
  const auto id = static_cast<Id>(journal_.tensors.size() - 1);
  if (key != nullptr) live_[key] = id;
  return id;
}

void Log::free(const void* key) {
  const std::lock_guard lock(mutex_);
  const auto known = live_.find(key);
  if (known == live_.end()) return;
  if (has_room(1)) journal_.entries.push_back({What::Free, known->second, now()});
  live_.erase(known);
}

void Log::free(Id tensor, int64_t time) {
  const std::lock_guard lock(mutex_);
  if (tensor != kNone && has_room(1)) journal_.entries.push_back({What::Free, tensor, time});
}

void Log::set_name(Id tensor, std::string_view name) {
  const std::lock_guard lock(mutex_);
  if (tensor != kNone) journal_.tensors.at(tensor).name = intern_locked(name);
}

void Log::set_size(Id tensor, std::vector<int64_t> shape, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (tensor == kNone) return;
  Journal::Tensor& resized = journal_.tensors.at(tensor);
  resized.shape = std::move(shape);
  resized.bytes = bytes;
}

void Log::set_parameter(Id tensor, std::string_view path, std::string_view part) {
  const std::lock_guard lock(mutex_);
  if (tensor == kNone || journal_.tensors.at(tensor).module != kNone) return;
  Journal::Tensor& parameter = journal_.tensors[tensor];
  parameter.kind = part == "grad" ? Kind::Gradient : Kind::Parameter;
  parameter.module = intern_locked(parent_of(path));
  if (parameter.name != 0) return;
  std::string name(path);
  parameter.name = intern_locked(part.empty() ? name : name.append(".").append(part));
}

Id Log::add_op(const OpEvent& op, std::span<const Id> reads, std::span<const Id> writes) {
  const std::lock_guard lock(mutex_);
  if (!has_room(1 + reads.size() + writes.size())) return kNone;
  const auto id = static_cast<Id>(journal_.ops.size());
  journal_.ops.push_back({op, op.lead + op.end - op.start});
  journal_.entries.push_back({What::Op, id, op.start});
  for (const Id tensor : reads) {
    if (tensor != kNone) journal_.entries.push_back({What::Read, tensor, 0});
  }
  for (const Id tensor : writes) {
    if (tensor != kNone) journal_.entries.push_back({What::Write, tensor, 0});
  }
  return id;
}

void Log::set_device_times(Id op, int64_t start, int64_t end) {
  const std::lock_guard lock(mutex_);
  if (op == kNone) return;
  Journal::Op& timed = journal_.ops.at(op);
  timed.start = start;
  timed.end = std::max(start, end);
  timed.cost = std::max(timed.cost, end - start);
  timed.on_device = true;
}

Id Log::save(Id tensor, uint64_t node, bool is_hooked) {
  const std::lock_guard lock(mutex_);
  if (tensor == kNone || !has_room(1)) return kNone;
  const auto id = static_cast<Id>(journal_.saves.size());
  journal_.saves.push_back({tensor, node, is_hooked});
  journal_.entries.push_back({What::Save, id, now()});
  return id;
}

void Log::unpack(Id save) {
  const std::lock_guard lock(mutex_);
  if (save != kNone && has_room(1)) journal_.entries.push_back({What::Unpack, save, now()});
}

void Log::let_go(Id tensor) {
  const std::lock_guard lock(mutex_);
  if (tensor != kNone && has_room(1)) journal_.entries.push_back({What::LetGo, tensor, 0});
}

void Log::add_training_line(Id line) {
  const std::lock_guard lock(mutex_);
  if (line != kNone) journal_.training_lines.insert(line);
}

void Log::end_step() {
  const std::lock_guard lock(mutex_);
  if (has_room(1)) journal_.entries.push_back({What::Step, kNone, now()});
}

}  // namespace finegrad::track
