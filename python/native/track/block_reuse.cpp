// Lets PyTorch's new CPU tensors take the place of those that offloading has freed.
//
// PyTorch asks `posix_memalign` for memory. glibc looks for a free block with room to spare for
// aligning, and so passes over one that a tensor of the same size has just left, aligned though it
// is. The heap then keeps growing into fresh pages. `malloc` does take such a block.
//
// While a plan is entered, PyTorch's entry for `posix_memalign` in its table of imports leads to a
// function that tries `malloc` first. Any block is still one that `free` takes, at any later time.
#include <link.h>

#include <atomic>
#include <cstdlib>
#include <span>
#include <string_view>

#include "native/track/outputs.h"

namespace finegrad::python {
namespace {

using Allocate = int (*)(void**, size_t, size_t);

constexpr size_t kAlignment = 64, kSmallest = 1 << 16;
// What glibc puts before a block.
constexpr size_t kHeader = sizeof(size_t);

std::atomic<Allocate> original = nullptr;

int allocate_in_freed_block(void** block, size_t alignment, size_t bytes) {
  if (alignment != kAlignment || bytes < kSmallest || bytes > PTRDIFF_MAX) {
    return original.load()(block, alignment, bytes);
  }
  // With its header a block is a whole number of alignments, so the one after it is aligned too.
  bytes = (bytes + kHeader + kAlignment - 1) / kAlignment * kAlignment - kHeader;
  void* plain = std::malloc(bytes);
  if (plain != nullptr && reinterpret_cast<uintptr_t>(plain) % kAlignment == 0) {
    *block = plain;
    return 0;
  }
  std::free(plain);
  return original.load()(block, alignment, bytes);
}

// Null if the library does not import it, or binds its imports at once and then locks them.
Allocate* import_entry(const dl_phdr_info& library) {
  const ElfW(Dyn)* entry = nullptr;
  ElfW(Addr) locked_until = 0;
  for (const ElfW(Phdr) & part : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
    if (part.p_type == PT_GNU_RELRO) locked_until = part.p_vaddr + part.p_memsz;
    if (part.p_type == PT_DYNAMIC) {
      entry = reinterpret_cast<const ElfW(Dyn)*>(library.dlpi_addr + part.p_vaddr);
    }
  }
  ElfW(Addr) values[DT_NUM] = {};
  for (; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag < DT_NUM) values[entry->d_tag] = entry->d_un.d_ptr;
  }
  // Most loaders make these addresses absolute.
  if (values[DT_PLTREL] != DT_RELA || values[DT_JMPREL] < library.dlpi_addr) return nullptr;
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(values[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(values[DT_STRTAB]);
  const std::span imports(reinterpret_cast<const ElfW(Rela)*>(values[DT_JMPREL]),
                          values[DT_PLTRELSZ] / sizeof(ElfW(Rela)));
  for (const ElfW(Rela) & relocation : imports) {
    const std::string_view name = names + symbols[ELF64_R_SYM(relocation.r_info)].st_name;
    if (name == "posix_memalign" && relocation.r_offset >= locked_until) {
      return reinterpret_cast<Allocate*>(library.dlpi_addr + relocation.r_offset);
    }
  }
  return nullptr;
}

Allocate* pytorchs_entry() {
  Allocate* found = nullptr;
  const auto visit = [](dl_phdr_info* library, size_t /*size*/, void* result) {
    if (!std::string_view(library->dlpi_name).ends_with("/libc10.so")) return 0;
    *static_cast<Allocate**>(result) = import_entry(*library);
    return 1;
  };
  dl_iterate_phdr(visit, &found);
  return found;
}

}  // namespace

bool count_block_reusers(int change) {
  static Allocate* const entry = pytorchs_entry();
  static int count = 0;
  if (entry == nullptr) return false;
  const std::atomic_ref<Allocate> target(*entry);
  // Should another tool take the entry meanwhile, it may go on calling ours, which must then
  // never be made to call that tool.
  Allocate expected = allocate_in_freed_block;
  count += change;
  if (count == 0) return target.compare_exchange_strong(expected, original.load());
  if (original.load() == nullptr) original = target.load();
  expected = original.load();
  target.compare_exchange_strong(expected, allocate_in_freed_block);
  return target.load() == allocate_in_freed_block;
}

}  // namespace finegrad::python
