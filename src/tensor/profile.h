#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <string>
#include <vector>

namespace mantissa {

/// All calls of one kernel on one size.
struct ProfileRow {
  std::string name;  ///< such as "matmul" or "tanh_backward"; kernels that are fused are joined by " + "
  std::string size;  ///< the dtype and the sizes
  std::int64_t calls = 0;
  double seconds = 0;
  double flops = 0;  ///< two for each multiply-add of a product, a convolution or attention; other kernels count none
  double bytes = 0;  ///< of the operands, each counted once
};

/// Times every kernel that this thread runs until the end of the scope, eagerly or compiled. On a GPU it waits for
/// each.
class Profile {
 public:
  [[nodiscard]] Profile();
  ~Profile();
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;

  /// What has run so far, the slowest first.
  std::vector<ProfileRow> rows() const;

 private:
  class Timer;
  std::unique_ptr<Timer> timer_;
};

/// The rows as a table, with shares of the time, GFLOP/s and GB/s.
std::string to_string(const Profile& profile);
std::ostream& operator<<(std::ostream& out, const Profile& profile);

}  // namespace mantissa
