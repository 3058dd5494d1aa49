// Gives a target to libFuzzer, after writing its seeds to the folder `corpus`.
#include "fuzz.h"

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  std::filesystem::create_directory("corpus");
  int number = 0;
  for (const std::string& seed : finegrad::fuzz::seeds()) {
    std::ofstream("corpus/seed" + std::to_string(number++)) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  finegrad::fuzz::check({data, size});
  return 0;
}
