#include "llama.h"

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

namespace support {

using namespace mantissa;
using std::int64_t;

namespace {

/// Where some tokens are in their sequences. With a cache, the mask says which of its places each token sees.
struct Places {
  Tensor positions, mask = {};
};

struct LlamaAttention : nn::Callable<LlamaAttention> {
  explicit LlamaAttention(LlamaSizes given) : sizes(std::move(given)) {}

  LlamaSizes sizes;
  nn::Linear q = projection("q_proj", sizes.width, sizes.heads* sizes.head_width);
  nn::Linear k = projection("k_proj", sizes.width, sizes.key_heads* sizes.head_width);
  nn::Linear v = projection("v_proj", sizes.width, sizes.key_heads* sizes.head_width);
  nn::Linear out = projection("o_proj", sizes.heads* sizes.head_width, sizes.width);

  nn::Linear projection(const char* name, int64_t from, int64_t to) {
    return register_module(name, nn::Linear(from, to, {.bias = sizes.attention_bias}));
  }

  Tensor forward(const Tensor& x, const Places& places, const KeyCache* cache) const {
    auto heads = [&](const Tensor& all) {
      return transpose(reshape(all, {x.size(0), x.size(1), -1, sizes.head_width}), 1, 2);
    };
    const Tensor queries = rotary(heads(q(x)), places.positions, {.base = sizes.rotary_base});
    Tensor keys = rotary(heads(k(x)), places.positions, {.base = sizes.rotary_base});
    Tensor values = heads(v(x));
    if (cache) {
      keys = index_copy_(cache->keys, 2, places.positions, keys);
      values = index_copy_(cache->values, 2, places.positions, values);
    }
    return out(flatten(transpose(attention(queries, keys, values, {.causal = !cache, .mask = places.mask}), 1, 2), 2));
  }
};

struct SwiGlu : nn::Module {
  explicit SwiGlu(const LlamaSizes& sizes)
      : gate(register_module("gate_proj", nn::Linear(sizes.width, sizes.hidden, {.bias = sizes.mlp_bias}))),
        up(register_module("up_proj", nn::Linear(sizes.width, sizes.hidden, {.bias = sizes.mlp_bias}))),
        down(register_module("down_proj", nn::Linear(sizes.hidden, sizes.width, {.bias = sizes.mlp_bias}))) {}

  nn::Linear gate, up, down;

  Tensor forward(const Tensor& x) override { return down(silu(gate(x)) * up(x)); }
};

struct LlamaBlock : nn::Callable<LlamaBlock> {
  explicit LlamaBlock(const LlamaSizes& sizes)
      : attend(register_module("self_attn", LlamaAttention(sizes))),
        mlp(register_module("mlp", SwiGlu(sizes))),
        first_norm(register_module("input_layernorm", nn::RMSNorm(sizes.width, {sizes.eps}))),
        second_norm(register_module("post_attention_layernorm", nn::RMSNorm(sizes.width, {sizes.eps}))) {}

  LlamaAttention attend;
  SwiGlu mlp;
  nn::RMSNorm first_norm, second_norm;

  Tensor forward(const Tensor& x, const Places& places, const KeyCache* cache) const {
    const Tensor y = x + attend(first_norm(x), places, cache);
    return y + mlp(second_norm(y));
  }
};

/// Throws std::runtime_error for what this file's model would compute differently from the config's.
LlamaSizes sizes_from(const nlohmann::json& config) {
  auto optional = [](const nlohmann::json& object, const char* key, const auto& otherwise) {
    try {
      return object.contains(key) && !object[key].is_null() ? object.value(key, otherwise) : otherwise;
    } catch (const nlohmann::json::type_error&) {
      throw std::runtime_error(std::string(key) + " cannot be " + object[key].dump());
    }
  };
  auto size = [&](const char* key, int64_t otherwise = 0) {
    const int64_t value = optional(config, key, otherwise);
    if (value < 1 || value > 1 << 24) throw std::runtime_error(std::string(key) + " is missing, or out of range");
    return value;
  };
  auto require = [&](const nlohmann::json& object, const char* key, const std::string& supported) {
    const std::string value = optional(object, key, supported);
    if (value != supported)
      throw std::runtime_error("its " + std::string(key) + " is " + value + ", but this sample supports only " +
                               supported);
  };
  require(config, "model_type", "llama");
  require(config, "hidden_act", "silu");
  const auto rope = optional(config, "rope_scaling", optional(config, "rope_parameters", nlohmann::json::object()));
  require(rope, "rope_type", "default");
  require(rope, "type", "default");
  if (config.contains("quantization_config")) throw std::runtime_error("this sample supports no quantised weights");

  LlamaSizes sizes{size("vocab_size"),  size("max_position_embeddings"), size("num_hidden_layers"),
                   size("hidden_size"), size("intermediate_size"),       size("num_attention_heads")};
  sizes.key_heads = size("num_key_value_heads", sizes.heads);
  sizes.head_width = size("head_dim", sizes.width / sizes.heads);
  sizes.eps = optional(config, "rms_norm_eps", sizes.eps);
  sizes.rotary_base = optional(rope, "rope_theta", optional(config, "rope_theta", sizes.rotary_base));
  sizes.ties_head = optional(config, "tie_word_embeddings", false);
  sizes.attention_bias = optional(config, "attention_bias", false);
  sizes.mlp_bias = optional(config, "mlp_bias", false);
  for (const auto& token : optional(config, "eos_token_id", nlohmann::json::array()))  // a number is a list of one
    sizes.end_tokens.push_back(token.get<int64_t>());
  return sizes;
}

}  // namespace

struct Llama::Body : nn::Callable<Body> {
  explicit Body(const LlamaSizes& sizes)
      : embed(register_module("embed_tokens", nn::Embedding(sizes.vocabulary, sizes.width))),
        layers(register_module("layers", nn::Sequential())),
        norm(register_module("norm", nn::RMSNorm(sizes.width, {sizes.eps}))) {
    for (int64_t i = 0; i < sizes.layers; ++i) layers.push_back(LlamaBlock(sizes));
  }

  nn::Embedding embed;
  nn::Sequential layers;
  nn::RMSNorm norm;

  Tensor forward(const Tensor& tokens, const Places& places, const KeyCache* cache) const {
    Tensor x = embed(tokens);
    for (std::size_t i = 0; i < layers.size(); ++i)
      x = layers.at<LlamaBlock>(i)(x, places, cache ? cache + i : nullptr);
    return norm(x);
  }
};

Llama::Llama(const LlamaSizes& sizes)
    : sizes_(sizes),
      body_(register_module("model", Body(sizes))),
      head_(register_module("lm_head", sizes.ties_head ? nn::Linear(body_.embed.weight())
                                                       : nn::Linear(sizes.width, sizes.vocabulary, {.bias = false}))) {}

Tensor Llama::forward(const Tensor& tokens) {
  return head_(body_(tokens, Places{arange(tokens.size(1), {}, tokens.device())}, nullptr));
}

Tensor Llama::forward(const Tensor& tokens, const Tensor& positions, const std::vector<KeyCache>& cache) const {
  const Tensor sees = arange(cache[0].keys.size(2), {}, tokens.device()) <= unsqueeze(positions, 1);
  const Tensor last = select(body_(tokens, Places{positions, sees}, cache.data()), 1, -1);
  Tensor logits = head_(last);
  if (finfo(logits.dtype()).eps <= finfo(DType::f32).eps) return logits;
  // In bf16, logits near 20 are 0.125 apart, so the likeliest tokens often tie. Theirs are summed again in f32.
  const auto [rounded, likeliest] = topk(logits, std::min<int64_t>(8, sizes_.vocabulary));
  const Tensor precise = sum(head_.weight()[likeliest].to(DType::f32) * unsqueeze(last, 1), -1);
  return scatter_add(logits.to(DType::f32), 1, likeliest, precise - rounded);
}

std::vector<KeyCache> Llama::new_cache(int64_t batch, int64_t length, DType dtype) const {
  const Shape shape{batch, sizes_.key_heads, length, sizes_.head_width};
  std::vector<KeyCache> cache(sizes_.layers);
  for (KeyCache& layer : cache)
    layer = {zeros(shape, dtype, head_.weight().device()), zeros(shape, dtype, head_.weight().device())};
  return cache;
}

Llama load_llama(const std::string& folder) {
  const std::string path = folder + "/config.json";
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot open " + path + ": download a model into that folder, as --help shows");
  LlamaSizes sizes;
  try {
    sizes = sizes_from(nlohmann::json::parse(file));
  } catch (const std::exception& error) {
    throw std::runtime_error(path + ": " + error.what());
  }
  const std::string whole = folder + "/model.safetensors", index = whole + ".index.json";
  StateDict weights = io::load(std::filesystem::exists(whole) || !std::filesystem::exists(index) ? whole : index);
  for (int64_t i = 0; i < sizes.layers; ++i)  // older files keep these, which follow from the config
    weights.erase("model.layers." + std::to_string(i) + ".self_attn.rotary_emb.inv_freq");
  for (const auto& [key, tensor] : weights) {
    if (!is_floating(tensor.dtype()) || size_of(tensor.dtype()) < 2)
      throw std::runtime_error(key + " is " + to_string(tensor.dtype()) +
                               ", but this sample supports no quantised weights");
  }
  auto has_layer = [&](int64_t i) {
    return weights.contains("model.layers." + std::to_string(i) + ".input_layernorm.weight");
  };
  if (!has_layer(sizes.layers - 1) || has_layer(sizes.layers))
    throw std::runtime_error(path + " says " + std::to_string(sizes.layers) +
                             " layers, but the weights have another number");
  return nn::from_state_dict(std::move(weights), [&] { return Llama(sizes); });
}

}  // namespace support
