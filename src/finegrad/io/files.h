// Reading a file, and replacing one atomically. Errors give the cause; callers add the path.
#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>

namespace finegrad::io {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

class InputFile {
 public:
  explicit InputFile(const std::string& path);

  // How many bytes have not been read.
  uint64_t left() const { return left_; }
  void read(void* into, uint64_t bytes);

 private:
  std::unique_ptr<std::FILE, CloseFile> file_;
  uint64_t left_ = 0;
};

// Writes to a new file beside `path`, which takes its place at `commit` and is removed otherwise.
// A symbolic link stays one, and a file that is replaced keeps its permissions.
class Replacement {
 public:
  explicit Replacement(const std::string& path);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  void write(const void* from, uint64_t bytes);
  void commit();

 private:
  std::string target_;
  std::string temporary_;
  std::unique_ptr<std::FILE, CloseFile> file_;
};

}  // namespace finegrad::io
