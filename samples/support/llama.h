// A language model in the form of Llama (Touvron and others, 2023), with the names that Hugging Face's files have.
#pragma once

#include <mantissa.h>

namespace support {

struct LlamaSizes {
  std::int64_t vocabulary = 0, context = 0, layers = 0, width = 0, hidden = 0;
  std::int64_t heads = 0, key_heads = 0, head_width = 0;
  double eps = 1e-6, rotary_base = 10000;
  bool ties_head = false, attention_bias = false, mlp_bias = false;
  std::vector<std::int64_t> end_tokens = {};
};

/// The keys and the values of one layer for all positions, each [batch, key heads, length, head width].
struct KeyCache {
  mantissa::Tensor keys, values;
};

class Llama : public mantissa::nn::Callable<Llama> {
 public:
  explicit Llama(const LlamaSizes& sizes);

  /// From token ids [batch, length] to the logits of the token after each, [batch, length, vocabulary].
  mantissa::Tensor forward(const mantissa::Tensor& tokens) override;
  /// The logits [batch, vocabulary] after the last of some tokens. Their keys go into the cache at their `positions`,
  /// and the cache must have those of all before them. No shape depends on the positions, so this can be compiled.
  mantissa::Tensor forward(const mantissa::Tensor& tokens, const mantissa::Tensor& positions,
                           const std::vector<KeyCache>& cache) const;

  std::vector<KeyCache> new_cache(std::int64_t batch, std::int64_t length, mantissa::DType dtype) const;
  const LlamaSizes& sizes() const { return sizes_; }

 private:
  struct Body;
  LlamaSizes sizes_;
  const Body& body_;
  mantissa::nn::Linear head_;
};

/// Reads config.json and the safetensors, whole or in shards, from a folder.
Llama load_llama(const std::string& folder);

}  // namespace support
