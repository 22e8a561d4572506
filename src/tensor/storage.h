#pragma once

#include <memory>

#include "device.h"
#include "dtype.h"

namespace mantissa::detail {

/// A block of device memory, shared by all of its views.
struct Storage {
  Storage(std::size_t size, Device where);
  /// Memory that is not its own, or none yet. It keeps `owner` alive.
  Storage(void* memory, std::size_t size, Device where, std::shared_ptr<const void> owner)
      : data(memory), bytes(size), device(where), owns(false), lender(std::move(owner)) {}
  ~Storage();
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  /// Moves storage that owns no memory, with all its views, to that of `owner`.
  void borrow(std::shared_ptr<Storage> owner) {
    data = owner->data;
    lender = std::move(owner);
    ++revision;
  }

  void* data;
  std::size_t bytes;
  Device device;
  std::uint64_t version = 0;  // counts writes, so that whoever kept a view can tell that it has changed

  std::uint64_t revision = 0;  // counts the other changes that outdate a recorded program, such as a conversion

  alignas(8) char own_value[8];  // on the CPU, one value needs no other memory
  bool owns = true;
  std::shared_ptr<const void> lender;
  bool is_exposed = false;   // the host has a pointer to it, and may write at any time
  bool is_argument = false;  // of a function that is being recorded, so a replay may find it anywhere
  bool is_picked = false;    // `x[index]` made it, so it is a copy that looks like a view
  bool is_traced = false;    // it was made during a recording that still lasts, and has no memory

  bool is_excluded = false;  // it stays wide among 16-bit weights, and no view of it takes part in promotion

  std::weak_ptr<Storage> snapshot;  // which shares this memory for now (see snapshot.h)

  // A weight remembers its last cast (see weight_cast.h).
  bool is_weight = false;
  struct {
    std::shared_ptr<Storage> copy;
    DType dtype{};
    std::uint64_t weight_version = 0, copy_version = 0;  // the two when they last agreed
  } cast;
};

}  // namespace mantissa::detail
