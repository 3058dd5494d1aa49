#include "finegrad/track/offload/mover.h"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <tuple>

#include "finegrad/tensor/error.h"
#include "finegrad/track/escape.h"

namespace finegrad::track {

// `mutex` guards the queue, the file's extents and the state of every parcel.
struct Mover::Shared {
  explicit Shared(const std::string& directory) : file(directory) {}

  void enqueue(Parcel& parcel) {
    parcel.state_ = Parcel::State::kQueued;
    queue.push_back(&parcel);
    has_work.notify_one();
  }

  void dequeue(Parcel& parcel) { queue.erase(std::ranges::find(queue, &parcel)); }

  void run(Parcel& parcel, std::unique_lock<std::mutex>& lock) {
    dequeue(parcel);
    parcel.state_ = Parcel::State::kRunning;
    lock.unlock();
    const int error = parcel.is_read_ ? file.read(parcel.offset_, parcel.memory_)
                                      : file.write(parcel.offset_, parcel.memory_);
    lock.lock();
    parcel.error_ = error;
    parcel.state_ = Parcel::State::kDone;
    finished.notify_all();
  }

  ScratchFile file;
  std::mutex mutex;
  std::condition_variable has_work, finished;
  std::deque<Parcel*> queue;
  bool stopping = false;
  std::thread thread;
};

Mover::Mover(const std::string& directory)
    : process_(getpid()), shared_(std::make_unique<Shared>(directory)) {
  shared_->thread = std::thread(&Mover::work, this);
}

Mover::~Mover() {
  // After a fork the lock may be held, and the conditions awaited, by a thread that is gone.
  if (is_inherited()) {
    std::ignore = shared_.release();
    return;
  }
  {
    const std::lock_guard lock(shared_->mutex);
    shared_->stopping = true;
  }
  shared_->has_work.notify_one();
  shared_->thread.join();
}

const ScratchFile& Mover::file() const { return shared_->file; }

bool Mover::is_inherited() const { return getpid() != process_; }

void Mover::work() {
  Shared& shared = *shared_;
  std::unique_lock lock(shared.mutex);
  while (true) {
    shared.has_work.wait(lock, [&] { return shared.stopping || !shared.queue.empty(); });
    if (shared.stopping) return;
    shared.run(*shared.queue.front(), lock);
  }
}

Parcel::Parcel(std::shared_ptr<Mover> mover, std::span<std::byte> memory)
    : mover_(std::move(mover)), memory_(memory) {
  expect_own_process();
  Mover::Shared& shared = *mover_->shared_;
  const std::lock_guard lock(shared.mutex);
  offset_ = shared.file.reserve(std::ssize(memory_));
  shared.enqueue(*this);
}

Parcel::~Parcel() {
  if (mover_->is_inherited()) return;
  Mover::Shared& shared = *mover_->shared_;
  std::unique_lock lock(shared.mutex);
  if (state_ == State::kQueued) shared.dequeue(*this);
  shared.finished.wait(lock, [&] { return state_ != State::kRunning; });
  shared.file.release(offset_, std::ssize(memory_));
}

void Parcel::fetch(std::byte* into) {
  wait();
  Mover::Shared& shared = *mover_->shared_;
  const std::lock_guard lock(shared.mutex);
  memory_ = {into, memory_.size()};
  is_read_ = true;
  shared.enqueue(*this);
}

bool Parcel::is_done() const {
  expect_own_process();
  const std::lock_guard lock(mover_->shared_->mutex);
  return state_ == State::kDone;
}

// A thread that would only wait for its turn in the queue does the work itself.
void Parcel::wait() {
  expect_own_process();
  Mover::Shared& shared = *mover_->shared_;
  std::unique_lock lock(shared.mutex);
  if (state_ == State::kQueued) shared.run(*this, lock);
  shared.finished.wait(lock, [&] { return state_ == State::kDone; });
  if (error_ != 0) {
    fail("offload: cannot ", is_read_ ? "read a tensor back from" : "write to",
         " the scratch file in ", valid_utf8(shared.file.directory()), ": ",
         std::generic_category().message(error_));
  }
}

void Parcel::expect_own_process() const {
  if (mover_->is_inherited()) {
    fail("offload: this tensor was moved out before the process forked, and only the parent can ",
         "read it back. Run forward and backward in one process");
  }
}

}  // namespace finegrad::track
