// What each buffer of a trace holds at the instruction being renamed.
//
// A buffer is in one of three states. Whole: a run of one value. Patched: that, with some elements
// replaced by stores, which are only noted. Open: a cell of its own, written in place.
#pragma once

#include "finegrad/plan/builder.h"

namespace finegrad::plan {

class Contents {
 public:
  Contents(const Trace& trace, Builder& builder);

  // The buffer is now `value[offset + i * stride]`.
  void set(Id buffer, Id value, int64_t offset = 0, int64_t stride = 1);
  // The buffer is now a new value, which is returned.
  Id define(Id buffer);
  // Notes that these elements are now those of `source`, which never changes.
  void patch(Id buffer, const Layout& layout, int64_t offset, const Place& source);
  // Makes the buffer a cell, if it is not one, and returns that.
  Id open(Id buffer);
  // Another buffer holds its value too, which must therefore never become a cell.
  void share(Id buffer) { buffers_[buffer].unread = false; }
  void forget(Id buffer) { buffers_[buffer].patches = {}; }

  // Where these elements are; put together in a new value if they are not all in one.
  Place find(Id buffer, const Layout& layout, int64_t offset);
  // The start of the buffer as consecutive elements of a value.
  Place run(Id buffer);
  // The buffer in a new cell.
  Id copy(Id buffer);

  bool is_open(Id buffer) const { return buffers_[buffer].open; }
  bool is_run(Id buffer) const;
  bool is_zero(Id buffer) const;
  // Whether these elements all come from one store, or from none.
  bool is_one_piece(Id buffer, const Layout& layout, int64_t offset) const;

 private:
  struct Store {
    Layout layout;
    int64_t offset;
    Place source;
    uint32_t site, place;
    int64_t visible = 0;  // scratch, while a view is put together
    int64_t cursor = 0;
  };
  struct Element {
    Id store = kNoId;   // none: the whole value shows through
    int32_t index = 0;  // from the offset of the store's source
  };
  struct State {
    Id value = kNoId;
    bool open = false;
    bool unread = false;  // `value` was made for this buffer, and nothing has read it
    Id last_store = kNoId;
    Id snapshot = kNoId;  // a value with all of the patched buffer as it is now
    Id stores_seen = 0;   // by the last snapshot
    int64_t offset = 0;
    int64_t stride = 1;
    std::vector<Element> patches;
  };
  struct Assembly {
    Id buffer, last_store;
    Layout layout;
    int64_t offset;
    bool operator==(const Assembly& other) const = default;
  };

  void take_snapshot(Id buffer);
  Place under(Id buffer, const Layout& layout, int64_t offset);
  std::optional<Place> in_one_value(Id buffer, const Layout& layout, int64_t offset);
  std::vector<Id> count_visible(const State& state, const Layout& layout, int64_t offset);
  Id assemble(Id buffer, const Layout& layout, int64_t offset, const std::vector<Id>& stores);

  const Trace& trace_;
  Builder& builder_;
  std::vector<State> buffers_;
  std::vector<Store> stores_;
  std::vector<int64_t> indices_;
  IdTable assembly_ids_;
  std::vector<Assembly> assemblies_;
  std::vector<Id> assembled_;
};

}  // namespace finegrad::plan
