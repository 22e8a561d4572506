#include "autograd/tape.h"
#include "cublas_rules.h"
#include "support/testing.h"

using namespace detail::cuda;

TEST_CASE("cublas: the library loads, with every function") {
  CHECK_NE(std::string(cublas().GetStatusString(CUBLAS_STATUS_NOT_SUPPORTED)).find("not supported"), std::string::npos);
}

TEST_CASE("cublas: accepts and rejects what our rules say" * doctest::skip(!cuda_available())) {
  auto& gpu = static_cast<Context&>(detail::backend(Device::cuda()));
  cudaDeviceProp properties{};
  REQUIRE_EQ(cudaGetDeviceProperties(&properties, 0), cudaSuccess);
  const int capability = 10 * properties.major + properties.minor;
  const Tensor memory = zeros({5, 4096}, DType::f64, Device::cuda());
  auto* data = detail::array_of(memory).data<double>();
  const Pointers pointers{data, data + 4096, data + 2 * 4096, data + 3 * 4096, data + 4 * 4096, data + 4 * 4096};

  auto product = [](cudaDataType_t a, cudaDataType_t b, cudaDataType_t d, int64_t depth = 32) {
    return Problem{a == CUDA_R_64F ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
                   {a, true, depth, 48, depth, 0, 8U << (depth % 16 == 0)},
                   {b, false, depth, 16, depth, 0, 8U << (depth % 16 == 0)},
                   {d, false, 48, 16, 48, 0, 16},
                   1,
                   false,
                   false};
  };
  std::vector<std::pair<std::string, Problem>> table;
  auto add = [&](const std::string& name, const Problem& problem) -> Problem& {
    return table.emplace_back(name, problem).second;
  };
  constexpr auto f32 = CUDA_R_32F, f16 = CUDA_R_16F, bf16 = CUDA_R_16BF, e4m3 = CUDA_R_8F_E4M3, e5m2 = CUDA_R_8F_E5M2;
  add("f64", product(CUDA_R_64F, CUDA_R_64F, CUDA_R_64F));
  add("f32 with a bias", product(f32, f32, f32)).has_bias = true;
  add("TF32", product(f32, f32, f32)).compute = CUBLAS_COMPUTE_32F_FAST_TF32;
  add("f16 with a bias", product(f16, f16, f16)).has_bias = true;
  add("f16 to f32", product(f16, f16, f32));
  add("bf16 to f32", product(bf16, bf16, f32));
  add("bf16 with a ragged depth", product(bf16, bf16, bf16, 20));
  add("E4M3 with a bias", product(e4m3, e4m3, bf16)).has_bias = true;
  add("E4M3 by E5M2 to f32", product(e4m3, e5m2, f32)).has_scale = true;
  add("E5M2 by E4M3", product(e5m2, e4m3, bf16)).has_scale = true;
  for (const Scales a : {Scales::vectors, Scales::squares}) {
    for (const Scales b : {Scales::vectors, Scales::squares}) {
      auto name = [](Scales scales) { return std::string(scales == Scales::vectors ? "vectors" : "squares"); };
      Problem& blocks = add("E4M3 in " + name(a) + " by " + name(b), product(e4m3, e4m3, bf16));
      blocks.has_scale = true;
      blocks.a_scales = a;
      blocks.b_scales = b;
    }
  }
  add("E5M2 by E5M2", product(e5m2, e5m2, bf16));
  add("f16 by bf16", product(f16, bf16, f32));
  add("f16 to bf16", product(f16, f16, bf16));
  add("FP8 with a ragged depth", product(e4m3, e4m3, bf16, 24));
  add("sizes that differ", product(f32, f32, f32)).b.rows = 16;
  add("a short leading dimension", product(f32, f32, f32)).a.leading = 16;
  if (capability <= 90) add("FP8 in the N, N form", product(e4m3, e4m3, bf16)).a = {e4m3, false, 48, 32, 48, 0, 16};

  for (const auto& row : table) {
    const std::string rule = broken_rule(row.second, capability);
    if (rule == "the GPU lacks these types") continue;  // the library may emulate them, but we never ask it to
    bool accepted = false;
    const std::string outcome = wrong_error(
        [&] {
          accepted = gpu.products().run(row.second, pointers);
          synchronize(Device::cuda());
        },
        {});
    INFO(row.first, ": ", rule);
    CHECK_EQ(accepted && outcome == "no error", rule.empty());
  }
}
