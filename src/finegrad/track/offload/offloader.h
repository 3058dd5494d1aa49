// Follows a schedule through a running step: decides at each save and unpack what moves.
//
// The step's saves are matched with the tracked ones by their order alone. That decides only when
// a storage moves: any that is away when it is needed is fetched then, so every step is right.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>

#include "finegrad/track/offload/heap_trimmer.h"
#include "finegrad/track/offload/schedule.h"

namespace finegrad::track {

// A saved storage as its framework holds it. It leaves and returns once at most.
class Cargo {
 public:
  virtual ~Cargo() = default;

  // Whether nothing else holds the storage, so that none can write it and leaving would free it.
  virtual bool is_unshared() = 0;
  // These two throw an `Error` if there is no room elsewhere. The storage then stays as it was.
  virtual void start_out() = 0;
  virtual void finish_out() = 0;
  // Whether `finish_out` would return at once.
  virtual bool is_out() = 0;
  virtual void cancel_out() = 0;
  virtual void start_in() = 0;
  virtual void finish_in() = 0;
};

struct Stash;
// A lap of the schedule, and a tick of it.
using Moment = std::pair<size_t, Tick>;

// What autograd keeps for a save. It may outlive the offloader, and be dropped on any thread.
struct Ticket {
  size_t lap, save;  // a step that saves more than the schedule lists goes round it again
  std::shared_ptr<Stash> stash;  // null if the storage is left alone

  Cargo* cargo() const;
};

// One thread at a time may call it.
class Offloader {
 public:
  using Warn = std::function<void(const std::string&)>;
  using MakeCargo = std::function<std::unique_ptr<Cargo>()>;

  Offloader(Schedule schedule, Warn warn);

  // The next save is matched with the first.
  void restart();
  // `storage` tells live storages apart, and is null for one that must not move.
  Ticket on_save(const void* storage, int64_t bytes, const MakeCargo& make_cargo);
  // Returns once the ticket's storage is in memory, where it then stays.
  void on_unpack(const Ticket& ticket);

  int64_t moved_bytes() const { return moved_bytes_; }

 private:
  using Weak = std::weak_ptr<Stash>;
  struct Departure {
    Weak stash;
    int64_t delay;
  };

  Ticket next_ticket();
  std::shared_ptr<Stash> stash_for(const Ticket& ticket, const void* storage, int64_t bytes,
                                   const MakeCargo& make_cargo);
  void forget_the_dead();
  void advance(Moment now);
  void start_departures();
  void finish_departures(int64_t allowance);
  void make_room(int64_t allowance);
  void start_returns(Moment now, int64_t allowance);
  void start_out(const std::shared_ptr<Stash>& stash);
  void finish_out(const std::shared_ptr<Stash>& stash);
  void keep(Stash& stash, const std::string& cause);

  Schedule schedule_;
  Warn warn_;
  HeapTrimmer heap_;
  size_t next_ = 0;         // counts the saves of all laps
  size_t forward_lap_ = 0;  // in which the latest forward pass began
  bool has_unpacked_ = false;
  bool has_warned_ = false;
  int64_t calls_ = 0;
  int64_t moved_bytes_ = 0;
  int64_t stashes_until_tidying_ = 0;
  std::shared_ptr<std::atomic<int64_t>> resident_bytes_;
  std::unordered_map<const void*, Weak> by_storage_;
  std::deque<Weak> staying_;                      // oldest first
  std::multimap<int64_t, Departure> departures_;  // by the call at which each is due
  std::deque<Weak> leaving_;
  std::multimap<Moment, Weak> returns_;
};

}  // namespace finegrad::track
