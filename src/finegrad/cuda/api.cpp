#include "finegrad/cuda/api.h"

#include <dlfcn.h>

#include "finegrad/tensor/error.h"

namespace finegrad::cuda {

Library::Library(const char* path) : handle_(dlopen(path, RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) fail("a library of NVIDIA's could not be loaded: ", dlerror());
}

void* Library::find(const char* symbol) const {
  void* found = dlsym(handle_, symbol);
  if (found == nullptr) fail("a library of NVIDIA's is too old: ", dlerror());
  return found;
}

}  // namespace finegrad::cuda
