#include "finegrad/tensor/storage.h"

#include <new>

#include "finegrad/tensor/pool.h"

namespace finegrad {
namespace {

// The elements follow the header in one block, a whole cache line after its start.
constexpr size_t kHeader = 64;
static_assert(sizeof(Storage) <= kHeader);

size_t block_size(DType dtype, int64_t size) {
  return kHeader + static_cast<size_t>(size * size_of(dtype));
}

}  // namespace

Ref<Storage> Storage::allocate(DType dtype, int64_t size) {
  if (size > int64_t{1} << 59) throw std::bad_alloc();
  auto* block = static_cast<std::byte*>(pool::allocate(block_size(dtype, size)));
  auto* storage = new (block) Storage;
  storage->dtype = dtype;
  storage->size = size;
  storage->data = block + kHeader;
  return Ref(storage);
}

Ref<Storage> Storage::borrow(void* data, DType dtype, int64_t size,
                             std::unique_ptr<Lender> lender) {
  Ref<Storage> storage = allocate(dtype, 0);
  storage->lent = true;
  storage->size = size;
  storage->data = static_cast<std::byte*>(data);
  storage->lender = std::move(lender);
  return storage;
}

void Storage::destroy(Storage* storage) noexcept {
  const size_t bytes = block_size(storage->dtype, storage->lent ? 0 : storage->size);
  storage->~Storage();
  pool::release(storage, bytes);
}

}  // namespace finegrad
