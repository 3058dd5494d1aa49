// Runs a target without libFuzzer: on its seeds, and on each of them cut or changed at each byte.
#include "fuzz.h"

int main() {
  using namespace finegrad::fuzz;
  int refused = 0;
  for (const std::string& seed : seeds()) {
    require(check(seed), "each seed is accepted");
    for (size_t i = 0; i < seed.size(); ++i) {
      std::string changed = seed;
      changed[i] ^= i % 2 == 0 ? '\x01' : '\x7f';
      for (const std::string& bytes : {seed.substr(0, i), changed}) refused += check(bytes) ? 0 : 1;
    }
  }
  require(refused > 0, "some damage is refused");
}
