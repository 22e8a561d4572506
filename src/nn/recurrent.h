// Recurrent layers, with PyTorch's equations, shapes and keys. Their state stays in at least f32 in every precision,
// because it adds up small changes over many steps.
#pragma once

#include "module.h"

namespace mantissa::nn {

/// Options of `LSTM` and `GRU`.
struct RecurrentOptions {
  std::int64_t num_layers = 1;
  bool bias = true;
  bool batch_first = false;    ///< sequences are [N, T, features], and not [T, N, features]
  double dropout = 0;          ///< between the layers
  bool bidirectional = false;  ///< a second set of weights reads from the end, and its outputs follow the first's
};

}  // namespace mantissa::nn

namespace mantissa::detail {

/// All of a recurrent layer but its cell.
class Recurrent : public nn::Module {
 protected:
  /// Takes the gates' shares of one input and of the last output, and moves the state on. Its first part is the output.
  using Cell = void (*)(const Tensor& of_input, const Tensor& of_hidden, std::vector<Tensor>& state);

  Recurrent(const char* name, Cell cell, std::int64_t gates, std::int64_t inputs, std::int64_t hidden,
            const nn::RecurrentOptions& options);
  /// Returns the outputs, and replaces the state, whose undefined parts are zeros, with the last one.
  Tensor run(const Tensor& x, std::vector<Tensor>& state) const;

 private:
  struct Weights {
    Tensor input, hidden, input_bias, hidden_bias;
  };
  Tensor scan(const Weights& weights, const Tensor& x, bool reverses, std::vector<Tensor>& state) const;

  const char* name_;
  Cell cell_;
  std::int64_t inputs_, hidden_;
  nn::RecurrentOptions options_;
  std::vector<Weights> weights_;  // for each layer, and within it each direction
};

}  // namespace mantissa::detail

namespace mantissa::nn {

/// Long short-term memory (Hochreiter and Schmidhuber, 1997), for sequences [T, N, inputs] or [T, inputs]:
/// `auto [output, state] = lstm(x);`. As a plain Module, as in a `Sequential`, it gives only the output.
class LSTM : public detail::Recurrent {
 public:
  /// Each is [layers x directions, N, hidden]. An undefined one is zeros.
  struct State {
    Tensor h, c;
  };
  struct Result {
    Tensor output;
    State state;
  };

  LSTM(std::int64_t inputs, std::int64_t hidden, const RecurrentOptions& options = {});
  Result operator()(const Tensor& x, const State& state = {}) const;
  Tensor forward(const Tensor& x) override;
};

/// The gated recurrent unit (Cho and others, 2014), likewise: `auto [output, h] = gru(x);`.
class GRU : public detail::Recurrent {
 public:
  struct Result {
    Tensor output, h;
  };

  GRU(std::int64_t inputs, std::int64_t hidden, const RecurrentOptions& options = {});
  Result operator()(const Tensor& x, const Tensor& h = {}) const;
  Tensor forward(const Tensor& x) override;
};

}  // namespace mantissa::nn
