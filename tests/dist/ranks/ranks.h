// Scenarios that run on every rank, for tests/dist/run.
#pragma once

#include <mantissa.h>

#include <functional>
#include <map>

using namespace mantissa;

struct Run {
  dist::World& world;
  Device device;
  std::string file;

  /// The rank that does what the others do not.
  bool is_odd() const { return world.rank() == world.size() - 1; }
  /// A bit-for-bit comparison with rank 0.
  void require_equal_everywhere(const Tensor& own, const std::string& what) const;
};

using Scenario = std::function<void(const Run&)>;
/// Gives a scenario its name. Several may have the same.
bool add_scenario(const std::string& name, const Scenario& scenario);

void expect(bool holds, const std::string& what);
/// The text of what `action` throws, if it does.
std::string error_of(const std::function<void()>& action);
void expect_error(const std::string& part, const std::function<void()>& action);
/// All values in f64, on the CPU.
Tensor flattened(const std::vector<StateDict>& states);
