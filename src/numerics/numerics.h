// Tools that show what precision does to a model. None changes a bit of a run, and none costs anything while unused.
//
// They name an op by its site, such as "blocks.0.attn/scores/matmul#2": the path of its module, the names of the scopes
// around it, and which of the matmuls there it is.
#pragma once

#include "../amp/precision.h"

namespace mantissa::detail {
class Watcher;
}

namespace mantissa::amp {

/// The parameters to look at, with their names. Those of a list are named "0", "1", ...
struct NamedParameters : StateDict {
  NamedParameters(const nn::Module& model) : StateDict(model.named_parameters()) {}
  NamedParameters(StateDict named) : StateDict(std::move(named)) {}
  NamedParameters(const std::vector<Tensor>& list);
  NamedParameters(std::initializer_list<Tensor> list) : NamedParameters(std::vector(list)) {}
};

// ---- What precision costs on one batch

/// Errors are L2 norms of the difference from fp64, over the norm in fp64. Masks count for nothing.
struct OpError {
  std::string site;
  std::string format;         ///< that it ran in
  double added = 0;           ///< by its own roundings, or by making more of the errors that it was given
  double error = 0;           ///< of its result
  double input_error = 0;     ///< of its worst input
  double gradient_error = 0;  ///< of its result's gradient
  bool amplifies = false;     ///< it adds far more than rounding explains, as a cancellation does
  bool in_backward = false;   ///< that is where it adds most
};

struct GradientError {
  std::string parameter;
  double error = 0;  ///< where the true gradient is zero, it is measured against the norm of all gradients
  double cosine = 1;
};

/// What `compare` gives.
struct Comparison {
  std::string mode;
  double loss = 0;
  double exact_loss = 0;
  std::vector<OpError> ops = {};               ///< the one that adds most first
  std::vector<GradientError> parameters = {};  ///< the worst first
};

/// Runs `loss` and its backward in `precision` and in fp64, with the same random numbers. It changes no weight,
/// gradient, statistic, scale or random state.
Comparison compare(const Precision& precision, const NamedParameters& parameters, const std::function<Tensor()>& loss);

/// What `advise` gives.
struct Advice {
  std::vector<std::string> keep_f32 = {};  ///< the value for `PrecisionOptions::keep_f32`
  bool meets_tolerance = false;            ///< false if even f32 for every op does not
  double error_before = 0;                 ///< of the worst parameter's gradient
  double error_after = 0;
  std::int64_t products = 0;  ///< the sites of linear layers, matrix products, convolutions and attention
  std::int64_t products_in_f32 = 0;
};

/// Searches for few ops and layers to keep in f32, such that no parameter's gradient has an error above `tolerance`.
/// It runs `loss` many times, and like `compare` changes nothing.
Advice advise(const Precision& precision, const NamedParameters& parameters, const std::function<Tensor()>& loss,
              double tolerance);

// ---- What happens in a run

/// The op that made an inf or a NaN which reached the loss or a gradient.
struct Fault {
  std::string site;
  bool in_backward = false;
  std::int64_t step = 0;                 ///< from 1
  std::int64_t position = 0;             ///< among the ops of that step's forward pass, from 1
  std::string made = {};                 ///< such as "inf in f16[8, 4]"
  std::vector<std::string> inputs = {};  ///< the dtype, shape and range of each
  std::string cause = {};
  std::string remedy = {};
};

/// What ran at one site, or in one layer, in all the watched steps.
struct Usage {
  std::string name;
  std::map<std::string, std::int64_t> calls = {};  ///< by dtype or format
  std::int64_t casts = 0;
  std::int64_t saved_bytes = 0;  ///< for one backward pass, without weights and their casts
};

/// The values of one tensor in all the watched steps, just before they were rounded to `format`.
struct TensorSummary {
  std::string name;  ///< a site, or a parameter
  std::string role;  ///< "result" or its "gradient"; "input" or "weight" for an operand that was cast or quantised
  std::string format;
  FloatInfo limits = {};
  std::int64_t count = 0;
  std::int64_t zeros = 0;
  std::int64_t non_finite = 0;
  // Shares of the other values:
  double underflow = 0;  ///< that round to zero
  double subnormal = 0;
  double saturated = 0;  ///< that are beyond the largest value
  /// The share of the sum of magnitudes that underflows, as a mean over the steps.
  double lost = 0;
  std::int64_t first_lossy_step = 0;                    ///< in which that was over 1%, or 0
  double most_saturated = 0;                            ///< in any one step
  std::map<int, std::int64_t> exponents = {};           ///< how many lie in [2^e, 2^(e + 1))
  std::map<int, std::int64_t> unscaled_exponents = {};  ///< the same without the loss scale
  /// If they are whole numbers, such as positions: the most that rounding took of their distinct values, as a share.
  double merged = 0;
};

struct ParameterSummary {
  std::string name;
  DType dtype{};
  bool is_frozen = false;
  bool got_gradient = false;
  std::int64_t last_gradient_step = 0;
  bool gradient_is_zero = false;  ///< it got one, but always all zeros
  double gradient_size = 0;       ///< the mean magnitude, within a factor of 2
  bool was_written = false;
  /// How far rounding leaves its updates short, along their own direction, as a mean over the steps. None if no update
  /// was seen, if it is rounded stochastically, if its moments have 8 bits, or if its optimizer is sharded.
  std::optional<double> update_lost = {};
};

/// One step, or in a long run several.
struct TimelinePoint {
  std::int64_t step = 0;  ///< the first of them
  double loss = 0;        ///< the mean of those that are finite
  double scale = 1;       ///< of the last
  std::int64_t skipped = 0;
};

/// The share of each layer's values and gradients that underflow, over time. NaN marks a layer that did not run.
struct UnderflowMap {
  std::vector<std::int64_t> steps = {};
  std::vector<std::pair<std::string, std::vector<double>>> layers = {};
};

/// Something that went wrong, in plain words.
struct Finding {
  enum class Kind : std::uint8_t {
    non_finite,
    no_gradient,
    underflow,
    saturation,
    lost_updates,
    amplified_error,
    skips,
    merged_integers
  };
  Kind kind{};
  std::string where;  ///< a site or a parameter
  std::string text;
  std::string remedy;
};

/// All that a `Watch` has seen. Its size is bounded, however long the run.
struct NumericsReport {
  std::string title = "Numerics report";
  std::int64_t steps = 0;
  std::int64_t watched_steps = 0;
  std::int64_t skipped_steps = 0;
  std::int64_t non_finite_losses = 0;
  std::optional<Fault> fault = {};  ///< the first
  std::vector<Usage> ops = {};
  std::vector<Usage> layers = {};
  std::vector<TensorSummary> tensors = {};
  std::vector<ParameterSummary> parameters = {};
  std::vector<TimelinePoint> timeline = {};
  UnderflowMap underflow = {};
  std::optional<Comparison> comparison = {};  ///< for you to set

  /// The gravest first. A healthy run has none.
  std::vector<Finding> findings() const;
};

/// Options of `Watch`.
struct WatchOptions {
  /// Look into the first step and every so many after it, and into the one after a skip. Losses are kept for all.
  std::int64_t every = 1;
};

/// Watches this thread's ops, gradients and updates until the end of the scope.
class Watch {
 public:
  [[nodiscard]] explicit Watch(const NamedParameters& parameters, const WatchOptions& options = {});
  [[nodiscard]] Watch() : Watch(StateDict()) {}
  ~Watch();
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  /// What it has seen so far.
  NumericsReport report() const;

 private:
  std::unique_ptr<detail::Watcher> watcher_;
};

/// The report as one page that needs no other file, as JSON, and as text.
std::string to_html(const NumericsReport& report);
std::string to_json(const NumericsReport& report);
std::string to_string(const NumericsReport& report);
std::string to_string(const Comparison& comparison);
std::string to_string(const Advice& advice);
std::ostream& operator<<(std::ostream& out, const NumericsReport& report);
std::ostream& operator<<(std::ostream& out, const Comparison& comparison);
std::ostream& operator<<(std::ostream& out, const Advice& advice);

}  // namespace mantissa::amp
