#include "../../samples/support/llama.h"

#include <fstream>

#include "io/scratch.h"
#include "support/testing.h"

TEST_CASE("llama: loads from a folder, decodes with a cache what it computes without, and refuses what it cannot run") {
  const Scratch folder;
  const support::Llama original({11, 32, 2, 8, 12, 4, 2, 2, 1e-6, 500, true});
  auto load = [&](const std::string& more) {
    std::ofstream(folder / "config.json") << R"({"vocab_size": 11, "max_position_embeddings": 32, "hidden_size": 8,
        "num_hidden_layers": 2, "intermediate_size": 12, "num_attention_heads": 4, "num_key_value_heads": 2,
        "rope_theta": 500, "rope_scaling": null, "tie_word_embeddings": true, "eos_token_id": 2)"
                                          << more;
    return support::load_llama(folder / "");
  };
  CHECK_THROWS_WITH(support::load_llama(folder / ""), doctest::Contains("cannot open"));
  CHECK_ERROR(load("}"), "model.safetensors");
  io::save(folder / "model.safetensors", original.named_parameters());
  const support::Llama model = load("}");
  CHECK(model.sizes().end_tokens == std::vector<int64_t>{2});

  const Tensor tokens = randint(0, 11, {2, 5}), expected = original(tokens);
  const NoGrad no_grad;
  const auto cache = model.new_cache(2, 7, DType::f32);
  for (const auto& [first, end] : {std::pair(0, 3), {3, 4}, {4, 5}})
    CHECK_CLOSE(values(model(slice(tokens, 1, first, end), arange(first, end), cache)),
                values(select(expected, 1, end - 1)), 1e-4, 1e-5);

  CHECK_THROWS_WITH(load(""), doctest::Contains("config.json"));
  CHECK_THROWS_WITH(load(R"(, "model_type": "gpt2"})"), doctest::Contains("only llama"));
  CHECK_THROWS_WITH(load(R"(, "rope_parameters": {"rope_type": "yarn"}})"), doctest::Contains("yarn"));
  CHECK_ERROR(load(R"(, "mlp_bias": true})"), "up_proj.bias");
}
