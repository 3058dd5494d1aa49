#include "finegrad/tensor/storage.h"

#include "finegrad/tensor/storage_block.h"

namespace finegrad {

Ref<Storage> Storage::allocate(DType dtype, int64_t size) {
  if (size > int64_t{1} << 59) throw std::bad_alloc();
  return make_storage(dtype, size);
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

void Storage::destroy(Storage* storage) noexcept { destroy_storage(storage); }

}  // namespace finegrad
