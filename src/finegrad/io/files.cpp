#include "finegrad/io/files.h"

#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "finegrad/tensor/error.h"

namespace finegrad::io {
namespace {

void check(bool succeeded) {
  if (!succeeded) fail(std::generic_category().message(errno));
}

void expect_regular(const struct stat& status) {
  if (!S_ISREG(status.st_mode)) fail("it is not a regular file");
}

std::string resolved(const std::string& path) {
  char* real = realpath(path.c_str(), nullptr);
  std::string result = real != nullptr ? real : path;
  std::free(real);
  return result;
}

}  // namespace

InputFile::InputFile(const std::string& path) : file_(std::fopen(path.c_str(), "rbe")) {
  struct stat status = {};
  check(file_ && fstat(fileno(file_.get()), &status) == 0);
  expect_regular(status);
  left_ = status.st_size;
}

void InputFile::read(void* into, uint64_t bytes) {
  if (bytes != 0 && std::fread(into, bytes, 1, file_.get()) != 1) {
    check(std::ferror(file_.get()) == 0);
    fail("it was truncated while being read");
  }
  left_ -= bytes;
}

Replacement::Replacement(const std::string& path) : target_(resolved(path)) {
  struct stat old = {};
  const bool exists = stat(target_.c_str(), &old) == 0;
  if (exists) expect_regular(old);
  // The target's own name may be as long as a name can be.
  const std::string start = target_.substr(0, target_.rfind('/') + 1) + "finegrad-";
  // A name may be taken by what an interrupted process left behind.
  static std::atomic<uint64_t> serial = 0;
  do {
    temporary_ = start + std::to_string(getpid()) + '-' + std::to_string(serial++) + ".tmp";
    file_.reset(std::fopen(temporary_.c_str(), "wbxe"));
  } while (!file_ && errno == EEXIST);
  check(file_ != nullptr);
  // Some file systems have no permissions, so a failure here is no error.
  if (exists) fchmod(fileno(file_.get()), old.st_mode & 0777);
}

Replacement::~Replacement() {
  if (!temporary_.empty()) std::remove(temporary_.c_str());
}

void Replacement::write(const void* from, uint64_t bytes) {
  check(bytes == 0 || std::fwrite(from, bytes, 1, file_.get()) == 1);
}

// The bytes must be on the disk before the name is, or a power cut could leave an empty file.
void Replacement::commit() {
  check(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0);
  check(std::fclose(file_.release()) == 0);
  check(std::rename(temporary_.c_str(), target_.c_str()) == 0);
  temporary_.clear();
}

}  // namespace finegrad::io
