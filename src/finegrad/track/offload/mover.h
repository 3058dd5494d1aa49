// The background thread that copies memory to a scratch file and back.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "finegrad/track/offload/scratch_file.h"

namespace finegrad::track {

class Mover {
 public:
  // See `ScratchFile` for `directory`.
  explicit Mover(const std::string& directory);
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  ~Mover();

  const ScratchFile& file() const;
  // A forked process has no thread, and the file is still its parent's to overwrite.
  bool is_inherited() const;

 private:
  friend class Parcel;
  struct Shared;

  void work();

  pid_t process_;
  std::unique_ptr<Shared> shared_;
};

// The copy of some memory in a mover's file. Memory that is given to it must last until `wait`
// returns or the parcel is destroyed, which abandons a transfer that has not begun.
class Parcel {
 public:
  // Starts to write `memory`, which is not empty.
  Parcel(std::shared_ptr<Mover> mover, std::span<std::byte> memory);
  Parcel(const Parcel&) = delete;
  Parcel& operator=(const Parcel&) = delete;
  ~Parcel();

  // Starts to read the bytes back, once their writing is done.
  void fetch(std::byte* into);
  bool is_done() const;
  // Throws an `Error` with the cause if the transfer failed.
  void wait();

 private:
  friend class Mover;
  enum class State : uint8_t { kQueued, kRunning, kDone };

  void expect_own_process() const;

  std::shared_ptr<Mover> mover_;
  std::span<std::byte> memory_;
  int64_t offset_ = 0;
  bool is_read_ = false;
  State state_ = State::kQueued;
  int error_ = 0;
};

}  // namespace finegrad::track
