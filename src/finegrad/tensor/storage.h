// A run of elements of one dtype, in finegrad's memory or lent by a host such as PyTorch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "finegrad/tensor/dtype.h"
#include "finegrad/tensor/ref.h"

namespace finegrad {

struct Root;
struct Saved;

// Keeps lent memory alive, and hears of writes to it.
class Lender {
 public:
  virtual ~Lender() = default;
  // `recorded` says that the write joins the tape. May throw to refuse the write.
  virtual void before_write(Root& /*root*/, bool /*recorded*/) {}
  virtual void after_write(Root& /*root*/, bool /*recorded*/) {}
};

struct Storage {
  uint32_t refs = 0;
  DType dtype = DType::Float32;
  bool lent = false;
  bool write_recorded = false;  // the last write joined the tape
  uint32_t version = 0;         // counts writes in place
  uint32_t views = 0;           // numbers those that have been made
  uint32_t views_written = 0;   // those made before the last write
  uint32_t buffer = 0;          // this storage's number in the trace numbered `trace`
  uint64_t trace = 0;
  int64_t size = 0;  // in elements
  std::byte* data = nullptr;
  Saved* readers = nullptr;  // the tape's claims on these values, as a linked list
  std::unique_ptr<Lender> lender;

  // Uninitialised. Throws std::bad_alloc.
  static Ref<Storage> allocate(DType dtype, int64_t size);
  static Ref<Storage> borrow(void* data, DType dtype, int64_t size, std::unique_ptr<Lender> lender);
  static void destroy(Storage* storage) noexcept;

  std::byte* at(int64_t offset) const { return data + offset * size_of(dtype); }
};

}  // namespace finegrad
