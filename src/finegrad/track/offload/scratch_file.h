// A file without a name, whose space is lent out in extents.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>

namespace finegrad::track {

// Only its owner can read it, and the system removes it when it is closed or the process dies.
// `read` and `write` may run on any thread; the other members need a lock.
class ScratchFile {
 public:
  // An empty `directory` means $TMPDIR, else /tmp, or /var/tmp where /tmp is itself memory.
  explicit ScratchFile(const std::string& directory);
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  const std::string& directory() const { return directory_; }
  // Whether what is written here would still take up memory.
  bool is_in_memory() const;

  int64_t reserve(int64_t bytes);
  void release(int64_t offset, int64_t bytes);

  // These return 0, or the `errno` of their failure.
  int write(int64_t offset, std::span<std::byte> from);
  int read(int64_t offset, std::span<std::byte> into);

 private:
  std::string directory_;
  int descriptor_ = -1;
  int64_t end_ = 0;
  std::map<int64_t, int64_t> gaps_;  // sizes by offset; none touches another or the end
  std::atomic<int> lost_write_ = 0;
};

}  // namespace finegrad::track
