// The ways in which a place in a model departs from the thread's policy: a pinned module, and `keep_f32`.
#pragma once

#include <atomic>

#include "../observer.h"
#include "policy.h"

namespace mantissa::detail {

/// Runs every op in one dtype, and leaves f64 alone: fp64 mode, and a pinned module.
class FixedPolicy final : public Policy {
 public:
  explicit FixedPolicy(DType dtype) : dtype_(dtype) {}
  DType dtype_for(const OpInfo& /*op*/, DType widest) const override { return widest == DType::f64 ? widest : dtype_; }
  bool is_like(const Policy& other) const override {
    const auto* fixed = dynamic_cast<const FixedPolicy*>(&other);
    return fixed && fixed->dtype_ == dtype_;
  }
  DType dtype() const { return dtype_; }

 private:
  DType dtype_;
};

/// The sites, scopes and modules that a policy leaves in f32, or treats in some other way of their own.
struct KeepList {
  explicit KeepList(const std::vector<std::string>& given, const char* option = "keep_f32");
  bool has(std::string_view site) const;

  std::vector<std::string> names;
  mutable std::vector<std::atomic<bool>> used;  // whether some op has matched the name
};

/// Finds where in the model an op runs, if anyone needs to know, and tells the observer when it begins and ends.
class OpSite {
 public:
  /// Returns the policy for an op at this site: the given one, or f32 if that lists the site.
  const Policy* enter(const char* op, std::span<Tensor* const> inputs, const Policy* policy) {
    Place* place = counting_place();
    return place && !in_op_.previous() ? locate(place->next_site(op), inputs, policy) : policy;
  }
  void leave(DType dtype) {
    if (observer_ && std::uncaught_exceptions() == exceptions_) observer_->ends(dtype);
  }

 private:
  const Policy* locate(std::string site, std::span<Tensor* const> inputs, const Policy* policy);

  Scoped<bool> in_op_{thread_state().in_op, true};
  Observer* observer_ = nullptr;
  int exceptions_ = 0;
};

/// The name of every op that a policy is asked about, which are those that a user's lists may have.
std::vector<std::string_view> op_names();

}  // namespace mantissa::detail
