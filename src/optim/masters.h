// Master weights. A 16-bit weight of 1 cannot take a step of 1e-4: the sum rounds back to 1. So updates go to an f32
// master, and the weight is its rounding. A master counts only where it still rounds to the weight; anywhere else,
// someone has written the weight since, and that value wins. No bookkeeping can then go stale.
#pragma once

#include "../autograd/tape.h"

namespace mantissa::detail {

inline bool needs_master(const Tensor& parameter) { return size_of(parameter.dtype()) < 4; }

/// The parameter's master, made on first use. It may be stale.
const Tensor& master_of(const Tensor& parameter);

/// The parameter's value to the full precision that is known.
Tensor precise_value(const Tensor& parameter);

/// While shown, each narrow parameter is its master, for code that knows nothing of precision.
class MasterView {
 public:
  explicit MasterView(const std::vector<Tensor>& parameters) : parameters_(parameters) {}
  ~MasterView() { put_back(); }
  MasterView(const MasterView&) = delete;
  MasterView& operator=(const MasterView&) = delete;

  void show();
  /// Rounds the masters into the weights, and shows those again.
  void hide();

 private:
  void put_back() noexcept;

  const std::vector<Tensor>& parameters_;
  std::vector<std::pair<TensorState*, Array>> hidden_;
};

}  // namespace mantissa::detail
