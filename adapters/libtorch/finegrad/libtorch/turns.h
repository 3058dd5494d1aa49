// Lets any of libtorch's threads use a wrapped function's tensors, one thread at a time.
//
// finegrad's counts are not atomic, yet libtorch may run a backward or drop a tensor anywhere. Two
// rules keep that free of deadlocks. Dropping never waits: the thread whose turn it is finishes the
// job. And libtorch's objects are not released during a turn, as that can wait for Python's GIL.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

namespace finegrad::libtorch {

class Turns : public std::enable_shared_from_this<Turns> {
 public:
  // Waits for this thread's turn, which lasts until the end of the scope. Turns may nest.
  class Turn {
   public:
    explicit Turn(Turns& turns);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Turns& turns_;
  };

  // Any thread may drop the result: the object is destroyed during a turn.
  template <class T>
  std::shared_ptr<T> adopt(T object) {
    return {new T(std::move(object)),
            [turns = shared_from_this()](T* spent) { turns->discard(std::shared_ptr<T>(spent)); }};
  }

  // Drops `object` as soon as this thread is in no turn.
  static void drop_afterwards(std::shared_ptr<void> object);

 private:
  void discard(std::shared_ptr<void> object);
  void destroy_discarded();
  void leave();

  std::recursive_mutex turn_;
  std::mutex list_;
  std::vector<std::shared_ptr<void>> discarded_;  // under `list_`
};

}  // namespace finegrad::libtorch
