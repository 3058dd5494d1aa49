#include "finegrad/tensor/observer.h"

namespace finegrad {

constinit thread_local Observer* observer = nullptr;

}  // namespace finegrad
