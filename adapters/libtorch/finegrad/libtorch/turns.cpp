#include "finegrad/libtorch/turns.h"

#include <utility>

namespace finegrad::libtorch {
namespace {

using Objects = std::vector<std::shared_ptr<void>>;

// Plain data, because a thread may drop tensors after its destructors have run.
constinit thread_local int depth = 0;
constinit thread_local Objects* delayed = nullptr;

}  // namespace

Turns::Turn::Turn(Turns& turns) : turns_(turns) {
  turns.turn_.lock();
  ++depth;
}

Turns::Turn::~Turn() {
  turns_.leave();
  turns_.destroy_discarded();
}

void Turns::leave() {
  turn_.unlock();
  if (--depth == 0) delete std::exchange(delayed, nullptr);
}

void Turns::drop_afterwards(std::shared_ptr<void> object) {
  if (depth == 0) return;
  if (delayed == nullptr) delayed = new Objects;
  delayed->push_back(std::move(object));
}

void Turns::discard(std::shared_ptr<void> object) {
  {
    const std::lock_guard lock(list_);
    discarded_.push_back(std::move(object));
  }
  destroy_discarded();
}

// Every thread looks at the list after its turn, so nothing stays there.
void Turns::destroy_discarded() {
  for (;;) {
    Objects objects;
    {
      const std::lock_guard lock(list_);
      if (discarded_.empty() || !turn_.try_lock()) return;
      objects.swap(discarded_);
    }
    ++depth;
    objects.clear();
    leave();
  }
}

}  // namespace finegrad::libtorch
