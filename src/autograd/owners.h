// The ranks among which an optimizer's state is divided, as optimizers and checkpoints see them. src/dist implements
// it.
#pragma once

#include <functional>

#include "../tensor/kinds/collective.h"

namespace mantissa::detail {

class Owners {
 public:
  /// Fails unless all ranks have come to assemble what fits this description. Sets `latest`.
  virtual void assemble(const std::string& description) = 0;
  /// Then fills in the others' parts of a contiguous array on the CPU.
  virtual void gather_parts(const Array& whole, const Parts& parts) = 0;
  /// Runs `write` on rank 0 alone. If that throws, all throw.
  virtual void write_once(const char* op, const std::string& path, const std::function<void()>& write) = 0;

  /// Those among whom this thread has last assembled some state.
  static Owners*& latest() {
    static constinit thread_local Owners* owners = nullptr;
    return owners;
  }

  int rank = 0, size = 1;
  bool are_updating = false;  ///< a step of all ranks is in its update, and will gather the weights afterwards

 protected:
  ~Owners() = default;
};

}  // namespace mantissa::detail
