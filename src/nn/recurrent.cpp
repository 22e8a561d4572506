#include "recurrent.h"

#include <cmath>

#include "../autograd/ops/common.h"
#include "../autograd/ops/creation.h"
#include "../autograd/ops/model_ops.h"
#include "../tensor/element.h"
#include "init.h"
#include "module_state.h"

namespace mantissa {

using namespace detail;
using std::int64_t;

namespace {

/// The gates are input, forget, candidate and output.
void lstm_cell(const Tensor& of_input, const Tensor& of_hidden, std::vector<Tensor>& state) {
  Tensor &h = state[0], &c = state[1];
  const std::vector<Tensor> gates = split(of_input + of_hidden, h.size(-1), -1);
  c = sigmoid(gates[1]) * c + sigmoid(gates[0]) * tanh(gates[2]);
  h = sigmoid(gates[3]) * tanh(c);
}

/// The gates are reset, update and candidate.
void gru_cell(const Tensor& of_input, const Tensor& of_hidden, std::vector<Tensor>& state) {
  Tensor& h = state[0];
  const std::vector<Tensor> x = split(of_input, h.size(-1), -1), past = split(of_hidden, h.size(-1), -1);
  const Tensor candidate = tanh(x[2] + sigmoid(x[0] + past[0]) * past[2]);
  h = candidate + sigmoid(x[1] + past[1]) * (h - candidate);
}

}  // namespace

Recurrent::Recurrent(const char* name, Cell cell, int64_t gates, int64_t inputs, int64_t hidden,
                     const nn::RecurrentOptions& options)
    : name_(name), cell_(cell), inputs_(inputs), hidden_(hidden), options_(options) {
  if (inputs < 1 || hidden < 1 || options.num_layers < 1) {
    fail(name, "the inputs, the hidden size and the layers must be positive, but are ", inputs, ", ", hidden, " and ",
         options.num_layers);
  }
  checked_numel(name, {gates, hidden, hidden});
  require_probability(name, "dropout", options.dropout);
  const int64_t directions = options.bidirectional ? 2 : 1;
  const double bound = 1 / std::sqrt(static_cast<double>(hidden));
  for (int64_t i = 0; i < options.num_layers * directions; ++i) {
    auto add = [&](const char* kind, const Shape& shape) {
      const std::string key = text(kind, "_l", i / directions, i % directions == 1 ? "_reverse" : "");
      return register_parameter(key, nn::init::uniform_(new_parameter(name, shape), -bound, bound));
    };
    weights_.push_back({add("weight_ih", {gates * hidden, i < directions ? inputs : directions * hidden}),
                        add("weight_hh", {gates * hidden, hidden}),
                        options.bias ? add("bias_ih", {gates * hidden}) : Tensor(),
                        options.bias ? add("bias_hh", {gates * hidden}) : Tensor()});
  }
}

Tensor Recurrent::scan(const Weights& weights, const Tensor& x, bool reverses, std::vector<Tensor>& state) const {
  const Tensor of_inputs = linear(x, weights.input, weights.input_bias);  // for all steps in one product
  const DType dtype = of_inputs.dtype(), wide = compute_type(dtype);
  for (Tensor& part : state) part = part.to(wide);
  const Tensor wide_inputs = of_inputs.to(wide);
  std::vector<Tensor> outputs(x.size(0));
  Tensor output = state[0].to(dtype);
  for (int64_t done = 0; done < x.size(0); ++done) {
    const int64_t step = reverses ? x.size(0) - 1 - done : done;
    cell_(wide_inputs[step], linear(output, weights.hidden, weights.hidden_bias).to(wide), state);
    outputs[step] = output = state[0].to(dtype);
  }
  return stack(std::move(outputs));
}

Tensor Recurrent::run(const Tensor& x, std::vector<Tensor>& state) const {
  require_floating(name_, x);
  const bool swaps = options_.batch_first && x.dim() == 3;
  if ((x.dim() != 2 && x.dim() != 3) || x.size(-1) != inputs_ || x.size(swaps ? 1 : 0) == 0) {
    fail(name_, "needs sequences ", options_.batch_first ? "[N, T, " : "[T, N, ", inputs_, "] or [T, ", inputs_,
         "] of at least one step, but got ", array_of(x));
  }
  Tensor y = swaps ? transpose(x, 0, 1) : x;
  const Shape shape = with_size(with_size(y.shape(), 0, std::ssize(weights_)), y.dim() - 1, hidden_);
  for (Tensor& part : state) {
    if (!part.defined()) part = zeros(shape, DType::f32, x.device());
    if (part.shape() != shape) fail(name_, array_of(x), " needs a state of ", shape, ", but got ", array_of(part));
  }

  const std::size_t directions = options_.bidirectional ? 2 : 1;
  std::vector<std::vector<Tensor>> last(state.size());
  for (std::size_t first = 0; first < weights_.size(); first += directions) {
    if (first > 0) y = dropout(y, options_.dropout, is_training());
    std::vector<Tensor> outputs;
    for (std::size_t i = first; i < first + directions; ++i) {
      std::vector<Tensor> own(state.size());
      for (std::size_t part = 0; part < own.size(); ++part) own[part] = state[part][static_cast<int64_t>(i)];
      outputs.push_back(scan(weights_[i], y, i > first, own));
      for (std::size_t part = 0; part < own.size(); ++part) last[part].push_back(own[part]);
    }
    y = directions == 1 ? outputs[0] : concat(std::move(outputs), -1);
  }
  for (std::size_t part = 0; part < state.size(); ++part) state[part] = stack(last[part]);
  return swaps ? clone(transpose(y, 0, 1)) : y;
}

namespace nn {

LSTM::LSTM(int64_t inputs, int64_t hidden, const RecurrentOptions& options)
    : Recurrent("LSTM", lstm_cell, 4, inputs, hidden, options) {}

LSTM::Result LSTM::operator()(const Tensor& x, const State& state) const {
  std::vector<Tensor> parts{state.h, state.c};
  const Tensor output = inside([&] { return run(x, parts); });
  return {output, {parts[0], parts[1]}};
}

Tensor LSTM::forward(const Tensor& x) {
  std::vector<Tensor> parts(2);
  return run(x, parts);
}

GRU::GRU(int64_t inputs, int64_t hidden, const RecurrentOptions& options)
    : Recurrent("GRU", gru_cell, 3, inputs, hidden, options) {}

GRU::Result GRU::operator()(const Tensor& x, const Tensor& h) const {
  std::vector<Tensor> parts{h};
  const Tensor output = inside([&] { return run(x, parts); });
  return {output, parts[0]};
}

Tensor GRU::forward(const Tensor& x) {
  std::vector<Tensor> parts(1);
  return run(x, parts);
}

}  // namespace nn
}  // namespace mantissa
