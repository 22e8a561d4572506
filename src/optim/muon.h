#pragma once

#include <array>

#include "optimizer.h"

namespace mantissa::optim {

/// What `Muon` multiplies the learning rate of a matrix [rows, columns] by.
enum class MuonScaling : std::uint8_t {
  original,         ///< sqrt(max(1, rows / columns))
  match_rms_adamw,  ///< 0.2 sqrt(max(rows, columns)), with which AdamW's rate and decay carry over
};

/// Options of `Muon`.
struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;  ///< each step shrinks the weight by lr times this
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients = {3.4445, -4.775, 2.0315};
  double eps = 1e-7;
  std::int64_t ns_steps = 5;
  MuonScaling adjust_lr = MuonScaling::original;
};

/// Muon (Jordan and others, 2024): momentum, whose singular values a few Newton-Schulz steps in bf16 bring close to 1.
/// It takes only matrices. Give embeddings, biases and the output layer to AdamW, and both optimizers to one step.
class Muon : public Optimizer {
 public:
  explicit Muon(const std::vector<Tensor>& parameters, const MuonOptions& options = {});

 private:
  void update() final;
  void check_group(const GroupOptions& group) const final;
  void require_matrices() const;

  MuonOptions options_;
};

}  // namespace mantissa::optim
