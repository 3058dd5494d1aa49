#include "finegrad/track/offload/scratch_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "finegrad/tensor/error.h"
#include "finegrad/track/escape.h"

namespace finegrad::track {
namespace {

bool is_memory(const std::string& directory) {
  struct statfs status = {};
  return statfs(directory.c_str(), &status) == 0 &&
         (status.f_type == TMPFS_MAGIC || status.f_type == RAMFS_MAGIC);
}

std::string default_directory() {
  const char* chosen = std::getenv("TMPDIR");
  if (chosen != nullptr && *chosen != 0) return chosen;
  return is_memory("/tmp") ? "/var/tmp" : "/tmp";
}

int open_unnamed(const std::string& directory) {
  if (directory.find('\0') != std::string::npos) {
    fail<ValueError>("offload: the directory's path holds a null byte");
  }
  const int unnamed = open(directory.c_str(), O_TMPFILE | O_RDWR | O_EXCL | O_CLOEXEC, 0600);
  if (unnamed >= 0 || errno != EOPNOTSUPP) return unnamed;
  // Network file systems need a name, if only for a moment.
  std::string name = directory + "/finegrad-XXXXXX";
  const int named = mkostemp(name.data(), O_CLOEXEC);
  if (named >= 0) unlink(name.c_str());
  return named;
}

template <class Call>
int transfer(Call call, int descriptor, int64_t offset, std::span<std::byte> memory) {
  while (!memory.empty()) {
    const ssize_t moved = call(descriptor, memory.data(), memory.size(), offset);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return moved < 0 ? errno : EIO;
    memory = memory.subspan(moved);
    offset += moved;
  }
  return 0;
}

}  // namespace

ScratchFile::ScratchFile(const std::string& directory)
    : directory_(directory.empty() ? default_directory() : directory),
      descriptor_(open_unnamed(directory_)) {
  if (descriptor_ < 0) {
    fail("offload: cannot make a scratch file in ", valid_utf8(directory_), ": ",
         std::generic_category().message(errno), ". Pass a writable `directory`");
  }
}

ScratchFile::~ScratchFile() { close(descriptor_); }

bool ScratchFile::is_in_memory() const { return is_memory(directory_); }

int64_t ScratchFile::reserve(int64_t bytes) {
  const auto gap = std::ranges::find_if(gaps_, [&](auto found) { return found.second >= bytes; });
  if (gap == gaps_.end()) return (end_ += bytes) - bytes;
  const auto [offset, size] = *gap;
  gaps_.erase(gap);
  if (size > bytes) gaps_[offset + bytes] = size - bytes;
  return offset;
}

void ScratchFile::release(int64_t offset, int64_t bytes) {
  if (const auto after = gaps_.extract(offset + bytes)) bytes += after.mapped();
  auto before = gaps_.lower_bound(offset);
  if (before != gaps_.begin() && (--before, before->first + before->second == offset)) {
    offset = before->first;
    bytes += before->second;
    gaps_.erase(before);
  }
  if (offset + bytes == end_) {
    end_ = offset;
  } else {
    gaps_[offset] = bytes;
  }
}

int ScratchFile::write(int64_t offset, std::span<std::byte> from) {
  return lost_write_ != 0 ? lost_write_.load() : transfer(pwrite, descriptor_, offset, from);
}

// If the disk refuses what the kernel had accepted, a later read gives older bytes and no error.
// `sync_file_range` tells of that once, for the whole file, and starts no writing of its own.
int ScratchFile::read(int64_t offset, std::span<std::byte> into) {
  if (const int error = transfer(pread, descriptor_, offset, into)) return error;
  if (sync_file_range(descriptor_, offset, 1, SYNC_FILE_RANGE_WAIT_BEFORE) != 0 &&
      (errno == EIO || errno == ENOSPC || errno == EDQUOT)) {
    lost_write_ = errno;
  }
  return lost_write_;
}

}  // namespace finegrad::track
