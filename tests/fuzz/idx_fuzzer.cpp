// The Fashion-MNIST example's `read_idx` throws only an Error that names the file, and accepts just
// the files that hold a header and the items that it counts.
#include "fuzz.h"
#include "idx.h"

namespace finegrad::fuzz {
namespace {

const Dims kShapes[] = {{}, {2, 3}};

std::string file_of(const std::string& items, const Dims& shape) {
  std::string header;
  const auto add = [&](int64_t number) {
    for (const int shift : {24, 16, 8, 0}) header += static_cast<char>(number >> shift);
  };
  add(0x801 + shape.size());
  add(std::ssize(items) / (shape.empty() ? 1 : shape[0] * shape[1]));
  for (const int64_t size : shape) add(size);
  return header + items;
}

std::string gzipped(const std::string& bytes) {
  const TemporaryFile file;
  gzFile stream = gzopen(file.path().c_str(), "wb");
  gzfwrite(bytes.data(), 1, bytes.size(), stream);
  gzclose(stream);
  return file.bytes();
}

bool check_as(const std::string& bytes, const Dims& shape) {
  const TemporaryFile file(bytes);
  try {
    const std::vector<uint8_t> items = read_idx(file.path(), shape);
    const std::string plain = file_of({items.begin(), items.end()}, shape);
    const uint32_t sum = crc32_z(0, reinterpret_cast<const Bytef*>(plain.data()), plain.size());
    const std::string sum_bytes(reinterpret_cast<const char*>(&sum), sizeof sum);
    // A gzip file of several members has no checksum of the whole.
    const bool is_joined = bytes.find("\x1f\x8b", 1) != std::string::npos;
    require(bytes.starts_with("\x1f\x8b") ? is_joined || bytes.find(sum_bytes) != std::string::npos
                                          : bytes == plain,
            "the items are the file's");
    return true;
  } catch (const Error& error) {
    require(std::string(error.what()).starts_with(file.path()), "an error names the file");
    return false;
  }
}

}  // namespace

std::vector<std::string> seeds() {
  std::vector<std::string> files;
  for (const Dims& shape : kShapes) {
    files.push_back(file_of("twelve bytes", shape));
    files.push_back(gzipped(files.back()));
  }
  return files;
}

bool check(const std::string& bytes) {
  return check_as(bytes, kShapes[0]) || check_as(bytes, kShapes[1]);
}

}  // namespace finegrad::fuzz
