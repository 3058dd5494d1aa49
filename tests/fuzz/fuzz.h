// What each `*_fuzzer.cpp` defines and may use. It is linked with libfuzzer.cpp for `make fuzz`,
// and with replay.cpp for `make test`.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

namespace finegrad::fuzz {

// Inputs that the reader accepts.
std::vector<std::string> seeds();
// Whether the reader accepts `bytes`. Ends the process if it is wrong about them, or throws
// anything but its documented error.
bool check(const std::string& bytes);

inline void require(bool holds, const char* claim) {
  if (holds) return;
  std::cerr << "It does not hold that " << claim << ".\n";
  std::abort();
}

class TemporaryFile {
 public:
  TemporaryFile() { require(close(mkstemp(path_.data())) == 0, "a temporary file can be made"); }
  explicit TemporaryFile(const std::string& bytes) : TemporaryFile() {
    std::ofstream(path_) << bytes;
  }
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile() { unlink(path_.c_str()); }

  const std::string& path() const { return path_; }
  std::string bytes() const {
    std::ifstream file(path_);
    return {std::istreambuf_iterator<char>(file), {}};
  }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "finegrad-XXXXXX";
};

}  // namespace finegrad::fuzz
