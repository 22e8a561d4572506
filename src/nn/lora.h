#pragma once

#include "layers.h"

namespace mantissa::nn {

/// Options of `LoRA`.
struct LoRAOptions {
  std::int64_t rank = 8;
  double alpha = 8;    ///< the update is multiplied by alpha / rank
  double dropout = 0;  ///< of the update's input
};

/// Low-rank adaptation (Hu and others, 2021): base(x) + B A x alpha / rank. It freezes the base, and B starts at zero.
/// Its modules are "base_layer", "lora_A" and "lora_B". Once it has replaced its base in a model, the model's own
/// handle to that layer runs it too: `model.replace_module("attn.q", nn::LoRA(model.attn.q))`.
class LoRA : public Module {
 public:
  explicit LoRA(const Linear& base, const LoRAOptions& options = {});
  Tensor forward(const Tensor& x) override;

  /// Adds the update to the base's weight, sets B to zero, and returns the base, which can take this module's place.
  Linear merge() const;

 private:
  LoRAOptions options_;
  Linear base_, down_, up_;
};

}  // namespace mantissa::nn
