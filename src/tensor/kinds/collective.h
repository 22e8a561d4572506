#pragma once

#include "kind.h"

namespace mantissa::detail {

struct Call;

/// Each of these three works in place, on every array of a list.
enum class CollectiveOp : std::uint8_t {
  all_reduce,      ///< every rank gets the sum over the ranks
  reduce_scatter,  ///< each rank gets that sum in its own part, and the rest of the array is spoiled
  all_gather,      ///< every rank gets each part from the rank that owns it
};

/// How elements are divided among the ranks: each owns `each` of them in turn, and the last also owns what is left.
struct Parts {
  std::int64_t count, each;
  int ranks;

  /// Parts that start at multiples of `unit`.
  static Parts of(std::int64_t count, int ranks, std::int64_t unit) {
    return {count, count / (ranks * unit) * unit, ranks};
  }
  std::int64_t start(int rank) const { return rank * each; }
  std::int64_t length(int rank) const { return rank + 1 < ranks ? each : count - start(rank); }
  /// A rank's part of a contiguous array.
  Array within(const Array& whole, int rank) const {
    return whole.reshaped({count}).sliced(0, start(rank), length(rank));
  }
};

/// Runs collective calls, on any device. src/dist implements it.
class Channel {
 public:
  virtual void run(const Call& call) = 0;

 protected:
  ~Channel() = default;
};

namespace kind {

/// Starts an exchange among the ranks, which then runs beside the calls that follow. With `waits`, it ends all that
/// have been started, and lists their arrays again, so that a program keeps those in place until then. The arrays are
/// contiguous, and are both the inputs and the results.
struct Collective {
  static constexpr Traits traits{.is_pure = false, .can_fail = true, .has_free_dtypes = false};

  Channel* channel = nullptr;
  CollectiveOp op = CollectiveOp::all_reduce;
  std::int64_t unit = 1;  ///< of the parts
  bool waits = false;

  std::string name(const char* /*user*/, Operands /*out*/, Operands /*in*/) const {
    return waits ? "await_collectives" : name_among({"all_reduce", "reduce_scatter", "all_gather"}, op);
  }
  bool operator==(const Collective&) const = default;
};

}  // namespace kind
}  // namespace mantissa::detail
