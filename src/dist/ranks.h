// The ranks as their hosts see them. Every exchange starts with a meeting, at which each rank says what it has come
// for. So a rank that has failed, left, or made another call gives an error on all of them, where MPI alone would hang.
#pragma once

#include <optional>

#include "../autograd/owners.h"
#include "../tensor/program/program.h"
#include "router.h"

namespace mantissa::detail {

/// Something that must be the same on all ranks, boiled down to one number.
class Signature {
 public:
  Signature& add(std::uint64_t word) {
    value = (value ^ word) * 0x9e3779b97f4a7c15;
    value ^= value >> 32;
    return *this;
  }
  Signature& add(std::string_view words) {
    for (const char letter : words) add(static_cast<unsigned char>(letter));
    return add(words.size());
  }
  Signature& add(const Array& layout) {
    for (const std::int64_t size : layout.shape()) add(size);
    return add(layout.rank()).add(static_cast<std::uint64_t>(layout.dtype()));
  }

  std::uint64_t value = 1;
};

/// What a rank says at a meeting.
struct Greeting {
  Greeting() = default;
  explicit Greeting(const char* its_op, Signature its_signature = {});

  char op[24] = {};
  char failure[320] = {};  // empty if there was none
  std::uint64_t signature = 0;

  // Before the collectives of a step.
  double weight = 0;
  std::uint64_t needs = 0, recorded = 0;  // the signatures of its own plan, and of that in its program if it has one
  std::int64_t company = 0;               // names the set of programs that this one last ran with
  Program::Launch launch = Program::Launch::one_by_one;
  int device = -1;
  bool may_be_behind = false;  // its last step threw after the exchange

  std::int64_t generator[2] = {};  // after them
  bool has_programs = false;       // at the farewell
};

class Ranks final : public Owners {
 public:
  explicit Ranks(std::span<const std::byte> communicator);

  /// Returns the greetings of all ranks, after checking that they fit together. `signed_for` is what a signature
  /// covers.
  std::vector<Greeting> meet(const Greeting& own, const char* signed_for = "their tensors' shapes or dtypes");
  /// Goes to the next meeting only to say that this rank has failed.
  void report_failure(const char* op, const char* why);
  void leave(bool has_failed);
  /// For a rank that can no longer do its part of an exchange. Only its exit can free the others.
  void abandon();

  // These follow a meeting.
  void sum(const Array& array);
  void broadcast(const Array& array);
  std::vector<int> largest(std::vector<int> values);

  void assemble(const std::string& description) override;
  void gather_parts(const Array& whole, const Parts& parts) override;
  void write_once(const char* op, const std::string& path, const std::function<void()>& write) override;

  bool is_alone() const { return size == 1 && !exchanges_alone; }
  /// Makes even a single rank exchange, which is how a machine with one GPU can check NCCL.
  static inline bool exchanges_alone = false;

  std::shared_ptr<Router> router;  // each program with collectives in it holds this too
  std::optional<double> weight;
  std::int64_t meetings = 0;
  bool has_just_failed = false;  // at the latest meeting, so all ranks know
  bool is_exchanging = false;    // collectives are due, so the others would not come to a meeting

 private:
  std::vector<Greeting> gather(const Greeting& own);
  void exchange(CollectiveOp op, const Array& array, const Parts& parts);

  std::unique_ptr<Transport> transport_;
  bool has_ended_ = false;  // some rank has left, so there are no more meetings
};

}  // namespace mantissa::detail
