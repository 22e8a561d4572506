#include "support/testing.h"

TEST_CASE("profile: counts each kernel's calls, operations and bytes, eagerly and compiled") {
  for (const Device device : test_devices()) {
    const Tensor a = ones({3, 4}, {}, device);
    const Tensor b = ones({4, 5}, {}, device);
    const auto product = compile([&] { return matmul(a, b); });
    const Profile profile;
    matmul(a, b);
    for (int i = 0; i < 3; ++i) product();
    const std::vector<ProfileRow> rows = profile.rows();
    const auto row = std::ranges::find(rows, "matmul", &ProfileRow::name);
    REQUIRE(row != rows.end());
    CHECK_EQ(row->size, "f32 3 x 4 x 5");
    CHECK_CLOSE({static_cast<double>(row->calls), row->flops, row->bytes}, {4, 4 * 120, 4 * 4 * (12 + 20 + 15)}, 0);
    CHECK_NE(to_string(profile).find("GFLOP/s"), std::string::npos);
  }
}
