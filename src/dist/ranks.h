// Exchanges of arrays among the ranks. Each starts with a meeting, at which every rank says what it has come for. So a
// rank that has failed, left, or made another call gives an error on all of them, where MPI alone would hang.
#pragma once

#include <optional>

#include "../tensor/array.h"
#include "transport.h"

namespace mantissa::detail {

class Ranks {
 public:
  Ranks();

  /// What a rank says at a meeting.
  struct Greeting {
    char op[24];
    char failure[320];        // empty if there was none
    std::uint64_t signature;  // of the sizes and dtypes that it will exchange
    double weight;
    std::uint64_t seed, counter;  // of its generator
  };
  static Greeting greeting(const char* op, const std::string& description);

  /// Returns the greetings of all ranks, after checking that they fit together.
  std::vector<Greeting> meet(const Greeting& own);
  /// Goes to the next meeting only to say that this rank has failed.
  void report_failure(const char* op, const char* why);
  void leave(bool has_failed);

  /// Replaces contiguous f32 and f64 arrays with the sum over the ranks of `factor` times theirs.
  void sum(const std::vector<Array>& arrays, double factor);
  void broadcast(const Array& array);
  std::vector<double> largest(std::vector<double> values);

  int rank = 0, size = 1;
  std::optional<double> weight;
  std::int64_t failed_meetings = 0;

 private:
  std::vector<Greeting> gather(const Greeting& own);
  void sum_bucket(const std::vector<Array>& pieces, std::int64_t count, double factor);

  std::unique_ptr<Transport> transport_;
  bool has_ended_ = false;  // some rank has left, so there are no more meetings
};

}  // namespace mantissa::detail
