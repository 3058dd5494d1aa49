#include "finegrad/track/offload/offloader.h"

#include <algorithm>
#include <utility>

#include "finegrad/tensor/error.h"

namespace finegrad::track {

// A storage with all its saves. The offloader refers to it weakly, so it dies with the last.
struct Stash {
  enum class State : uint8_t { kStaying, kLeaving, kAway, kReturning, kSettled };

  ~Stash() { become(State::kAway); }

  void become(State next) {
    *resident_bytes += (int{state == State::kAway} - int{next == State::kAway}) * bytes;
    state = next;
  }

  std::unique_ptr<Cargo> cargo;
  int64_t bytes = 0;
  Moment returns;
  std::shared_ptr<std::atomic<int64_t>> resident_bytes;
  State state = State::kAway;
  bool has_left = false;  // so its first address may be another storage's
};

namespace {

using State = Stash::State;

// Asking whether a storage is unshared costs a call, and a program may hold any number of them.
constexpr size_t kRefusalsPerTick = 32;

std::shared_ptr<Stash> if_in(State state, const std::weak_ptr<Stash>& weak) {
  std::shared_ptr<Stash> stash = weak.lock();
  return stash && stash->state == state ? stash : nullptr;
}

void start_in(Stash& stash) {
  stash.cargo->start_in();
  stash.become(State::kReturning);
}

void settle(Stash& stash) {
  if (stash.state == State::kLeaving) stash.cargo->cancel_out();
  if (stash.state == State::kAway) start_in(stash);
  if (stash.state == State::kReturning) stash.cargo->finish_in();
  stash.become(State::kSettled);
}

}  // namespace

Cargo* Ticket::cargo() const { return stash ? stash->cargo.get() : nullptr; }

Offloader::Offloader(Schedule schedule, Warn warn)
    : schedule_(std::move(schedule)),
      warn_(std::move(warn)),
      heap_(schedule_.budget),
      resident_bytes_(std::make_shared<std::atomic<int64_t>>(0)) {
  if (schedule_.saves.empty()) {
    schedule_.saves = {{.begins_forward = true}};
    schedule_.allowance = {schedule_.budget};
  }
}

void Offloader::restart() {
  while (next_ % schedule_.saves.size() != 0) ++next_;
  has_unpacked_ = true;
}

Ticket Offloader::on_save(const void* storage, int64_t bytes, const MakeCargo& make_cargo) {
  Ticket ticket = next_ticket();
  const PlannedSave& planned = schedule_.saves[ticket.save];
  // What could not move in the tracked step is no part of the allowance.
  const bool is_known_to_stay =
      ticket.lap == forward_lap_ && !planned.is_movable && planned.bytes == bytes;
  if (storage != nullptr && bytes > 0 && !is_known_to_stay) {
    ticket.stash = stash_for(ticket, storage, bytes, make_cargo);
  }
  advance({ticket.lap, planned.saved});
  return ticket;
}

void Offloader::on_unpack(const Ticket& ticket) {
  has_unpacked_ = true;
  if (ticket.stash) settle(*ticket.stash);
  const Tick tick = schedule_.saves[ticket.save].unpacked;
  if (tick != kNoTick) advance({ticket.lap, tick});
}

// A save after a backward pass begins a forward pass, however long the last one was.
Ticket Offloader::next_ticket() {
  const size_t count = schedule_.saves.size();
  while (has_unpacked_ && !schedule_.saves[next_ % count].begins_forward) ++next_;
  if (std::exchange(has_unpacked_, false)) {
    forward_lap_ = next_ / count;
    has_warned_ = false;
  }
  const size_t number = next_++;
  return {number / count, number % count, nullptr};
}

std::shared_ptr<Stash> Offloader::stash_for(const Ticket& ticket, const void* storage,
                                            int64_t bytes, const MakeCargo& make_cargo) {
  if (--stashes_until_tidying_ < 0) forget_the_dead();
  const PlannedSave& planned = schedule_.saves[ticket.save];
  std::shared_ptr<Stash> stash = by_storage_[storage].lock();
  if (stash && !stash->has_left) return stash;
  stash = std::make_shared<Stash>();
  stash->resident_bytes = resident_bytes_;
  stash->cargo = make_cargo();
  stash->bytes = bytes;
  stash->returns = {ticket.lap, planned.returns};
  stash->become(State::kStaying);
  by_storage_[storage] = stash;
  staying_.push_back(stash);
  if (planned.leaves != kNoTick) {
    departures_.emplace(calls_ + 1 + planned.leaves - planned.saved, Departure{stash, 1});
  }
  return stash;
}

void Offloader::forget_the_dead() {
  std::erase_if(by_storage_, [](const auto& entry) { return entry.second.expired(); });
  std::erase_if(returns_, [](const auto& entry) { return !if_in(State::kAway, entry.second); });
  std::erase_if(staying_, [](const Weak& stash) { return !if_in(State::kStaying, stash); });
  stashes_until_tidying_ = std::ssize(by_storage_) + std::ssize(returns_) + 64;
}

void Offloader::advance(Moment now) {
  ++calls_;
  const int64_t allowance = schedule_.allowance[now.second];
  start_departures();
  finish_departures(allowance);
  make_room(allowance);
  start_returns(now, allowance);
  if (!schedule_.on_cpu || (schedule_.tensors.empty() && moved_bytes_ == 0)) return;
  if (has_unpacked_) {
    heap_.in_backward();
  } else {
    heap_.in_forward(allowance - *resident_bytes_);
  }
}

// A storage that is held for longer than it was when tracked is asked again, ever less often.
void Offloader::start_departures() {
  while (!departures_.empty() && departures_.begin()->first <= calls_) {
    const Departure due = departures_.extract(departures_.begin()).mapped();
    const std::shared_ptr<Stash> stash = if_in(State::kStaying, due.stash);
    if (!stash) continue;
    if (stash->cargo->is_unshared()) {
      start_out(stash);
    } else {
      departures_.emplace(calls_ + due.delay, Departure{stash, 2 * due.delay});
    }
  }
}

// The step waits for a write only where it would otherwise exceed its budget.
void Offloader::finish_departures(int64_t allowance) {
  while (!leaving_.empty()) {
    const std::shared_ptr<Stash> stash = if_in(State::kLeaving, leaving_.front());
    if (stash && *resident_bytes_ <= allowance && !stash->cargo->is_out()) return;
    leaving_.pop_front();
    if (stash) finish_out(stash);
  }
}

// A step that saves more than the tracked one also moves storages that were not chosen.
void Offloader::make_room(int64_t allowance) {
  size_t refusals = std::min(staying_.size(), kRefusalsPerTick);
  while (*resident_bytes_ > allowance && refusals > 0 && !staying_.empty() && !has_warned_) {
    const std::shared_ptr<Stash> stash = if_in(State::kStaying, staying_.front());
    staying_.pop_front();
    if (!stash) continue;
    if (stash->cargo->is_unshared()) {
      start_out(stash);
      finish_departures(allowance);
    } else {
      staying_.push_back(stash);
      --refusals;
    }
  }
}

void Offloader::start_returns(Moment now, int64_t allowance) {
  while (true) {
    const auto next = returns_.lower_bound({now.first, 0});
    if (next == returns_.end() || next->first > now) return;
    const std::shared_ptr<Stash> stash = if_in(State::kAway, next->second);
    if (stash && *resident_bytes_ + stash->bytes > allowance) return;
    returns_.erase(next);
    if (stash) start_in(*stash);
  }
}

void Offloader::start_out(const std::shared_ptr<Stash>& stash) {
  try {
    stash->cargo->start_out();
  } catch (const Error& error) {
    return keep(*stash, error.what());
  }
  stash->become(State::kLeaving);
  leaving_.push_back(stash);
}

void Offloader::finish_out(const std::shared_ptr<Stash>& stash) {
  try {
    stash->cargo->finish_out();
  } catch (const Error& error) {
    return keep(*stash, error.what());
  }
  stash->become(State::kAway);
  stash->has_left = true;
  moved_bytes_ += stash->bytes;
  returns_.emplace(stash->returns, stash);
}

void Offloader::keep(Stash& stash, const std::string& cause) {
  stash.become(State::kSettled);
  if (std::exchange(has_warned_, true)) return;
  warn_(cause + ". The tensor stays in memory, so this step may exceed its budget");
}

}  // namespace finegrad::track
