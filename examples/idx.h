// Reads the IDX files in which MNIST and its relatives come: a header of big-endian numbers, which
// are a code for the type and rank and then the size of each dimension, followed by the elements.
#pragma once

#include <zlib.h>

#include <memory>
#include <string>
#include <vector>

#include "finegrad/tensor/dims.h"
#include "finegrad/tensor/error.h"

// The items of a file of bytes, gzipped or not.
inline std::vector<uint8_t> read_idx(const std::string& path, const finegrad::Dims& item_shape) {
  using finegrad::fail;
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) fail("cannot open ", path, ". On Debian: sudo apt-get install dataset-fashion-mnist");
  // It is read to its end, where the checksum is, and no size in its header is trusted before.
  std::vector<uint8_t> bytes;
  uint8_t block[16384];
  while (const size_t count = gzfread(block, 1, sizeof block, file.get())) {
    bytes.insert(bytes.end(), block, block + count);
  }
  int status = Z_OK;
  const char* cause = gzerror(file.get(), &status);  // starts with the path
  if (status != Z_OK) fail(cause);

  auto next = bytes.begin();
  const auto number = [&] {
    if (bytes.end() - next < 4) fail(path, " is truncated");
    int64_t value = 0;
    for (int i = 0; i < 4; ++i) value = value << 8 | *next++;
    return value;
  };
  bool fits = number() == 0x801 + item_shape.size();
  int64_t total = number();
  for (const int64_t size : item_shape) {
    fits = fits && number() == size;
    total *= size;
  }
  if (!fits || total == 0) fail(path, " is not an IDX file of items of shape ", item_shape);
  bytes.erase(bytes.begin(), next);
  if (std::ssize(bytes) != total) {
    fail(path, " has ", bytes.size(), " bytes of items, but its header counts ", total);
  }
  return bytes;
}
