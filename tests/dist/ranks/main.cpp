// Usage: mpirun ranks SCENARIO[,SCENARIO...] [DEVICE [FILE]]. Even a single rank goes through the whole exchange.
#include <cstdio>
#include <sstream>

#include "dist/ranks.h"
#include "ranks.h"

static std::multimap<std::string, Scenario>& scenarios() {
  static std::multimap<std::string, Scenario> all;
  return all;
}

bool add_scenario(const std::string& name, const Scenario& scenario) {
  return scenarios().emplace(name, scenario), true;
}

void expect(bool holds, const std::string& what) {
  if (!holds) throw std::logic_error("FAILED: " + what);
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}

void expect_error(const std::string& part, const std::function<void()>& action) {
  const std::string error = error_of(action);
  expect(error.find(part) != std::string::npos, "wanted an error with \"" + part + "\", but got \"" + error + "\"");
}

Tensor flattened(const std::vector<StateDict>& states) {
  std::vector<Tensor> all;
  for (const StateDict& state : states) {
    for (const auto& [name, tensor] : state) all.push_back(flatten(tensor.detach().to(Device::cpu()).to(DType::f64)));
  }
  return concat(all);
}

void Run::require_equal_everywhere(const Tensor& own, const std::string& what) const {
  const Tensor first = clone(own);
  world.broadcast(first);
  expect(all(first == own).item() != 0, what + " differs among the ranks");
}

int main(int argc, char** argv) {
  detail::Ranks::exchanges_alone = true;
  try {
    dist::World world;
    const Run run{world, Device::parse(argc > 2 ? argv[2] : "cpu"), argc > 3 ? argv[3] : ""};
    std::istringstream names(argc > 1 ? argv[1] : "");
    for (std::string name; std::getline(names, name, ',');) {
      const auto [first, end] = scenarios().equal_range(name);
      expect(first != end, "there is no scenario " + name);
      for (auto each = first; each != end; ++each) each->second(run);
    }
    world.sum(ones({1}));
    if (world.rank() == 0) std::printf("%d ranks agree\n", world.size());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
