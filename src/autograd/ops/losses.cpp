#include "../../tensor/kernels.h"
#include "common.h"
#include "creation.h"
#include "ops.h"

namespace mantissa {

using namespace detail;

Tensor detail::reduced(const Tensor& terms, Reduction reduction) {
  if (reduction == Reduction::batchmean) return sum(terms) / (terms.dim() > 0 ? terms.size(0) : 1);
  return reduction == Reduction::mean ? mean(terms) : reduction == Reduction::sum ? sum(terms) : terms;
}

Tensor detail::elementwise_loss(const OpInfo& op, Tensor& input, Tensor& target, Reduction reduction,
                                const std::function<Tensor(const Tensor&, const Tensor&)>& terms_of) {
  // Letting [N, 1] and [N] broadcast to [N, N] would train on the wrong loss without a word.
  if (!broadcasts_to(array_of(target, op.name).shape(), array_of(input, op.name).shape())) {
    fail(op.name, "the target ", array_of(target), " does not fit the input ", array_of(input),
         ": reshape one of them");
  }
  const OpScope scope(op, {&input, &target}, Inputs::wide);
  return scope.finish(reduced(terms_of(input, target), reduction));
}

namespace {

/// Saved: the logits, the labels, for a mean the number of items that count, and the kernel's statistics.
struct CrossEntropyBackward {
  std::int64_t ignored;
  Reduction reduction;
  std::size_t axis;  // of the classes

  void operator()(Backward& b) const {
    const DType wide = compute_type(b.grad().dtype());
    Tensor g = b.grad().to(wide);
    if (reduction == Reduction::mean) g = g / maximum(b.saved(2), 1);
    b.give(0, is_grad_enabled() ? composed(b.saved(0).to(wide), b.saved(1), g) : fused(b, array_of(g)));
  }

  Tensor fused(Backward& b, const Array& g) const {
    b.skip_cast(0);
    const Array& logits = b.saved_array(0);
    const Array& labels = b.saved_array(1);
    const Array result(logits.shape(), b.dtype(0), logits.device());
    const Array out = classes_last(result, axis);
    const Array in = classes_last(logits, axis);
    const Array weights = g.expanded(labels.shape());
    launch({"cross_entropy",
            kind::CrossEntropyBackward{ignored},
            g.dtype(),
            {&out},
            {&in, &labels, &b.saved_array(3), &weights}});
    return wrap(result);
  }

  Tensor composed(const Tensor& logits, const Tensor& labels, const Tensor& g) const {
    const auto at = static_cast<std::int64_t>(axis);
    const Tensor label = unsqueeze(labels, at);
    const Tensor counted = label != ignored;
    const Tensor weight = unsqueeze(expand(g, labels.shape()), at);
    const Tensor log_p = log_softmax(where(counted, logits, 0.0), at);
    std::vector<std::int64_t> along(logits.shape().size(), 1);
    along[axis] = logits.shape()[axis];
    const Tensor is_label = reshape(arange(along[axis], DType::i64, logits.device()), along) == label;
    return where(counted, where(is_label, expm1(log_p), exp(log_p)) * weight, 0.0);
  }

  static Array classes_last(Array array, std::size_t axis) {
    for (; axis + 1 < array.rank(); ++axis) array = array.transposed(axis, axis + 1);
    return array;
  }
};

/// The terms of each class, weighted if there are weights, and summed.
Tensor over_classes(const Tensor& terms, const Tensor& weight, std::int64_t axis) {
  if (!weight.defined()) return sum(terms, axis);
  std::vector<std::int64_t> shape(terms.dim() - axis, 1);
  shape[0] = weight.numel();
  return sum(terms * reshape(weight, shape), axis);
}

Tensor against_probabilities(const Tensor& logits, const Tensor& target, const Tensor& weight, std::int64_t axis,
                             const CrossEntropyOptions& options) {
  const double smoothing = options.label_smoothing;
  const Tensor p =
      smoothing == 0 ? target : target * (1 - smoothing) + smoothing / static_cast<double>(logits.size(axis));
  const Tensor log_q = log_softmax(logits, axis);
  const Tensor terms = p * where(p == 0 && log_q == -INFINITY, 0.0, log_q);  // a class that cannot occur costs nothing
  return reduced(-over_classes(terms, weight, axis), options.reduction);
}

/// Labels, with the options that the kernel lacks.
Tensor against_labels(const Tensor& logits, const Tensor& labels, const Tensor& weight, std::int64_t axis,
                      const CrossEntropyOptions& options) {
  const Tensor counts = labels != options.ignore_index;
  Tensor losses = cross_entropy(logits, labels, {options.ignore_index, Reduction::none});
  const Tensor shares = weight.defined() ? where(counts, weight[where(counts, labels, 0)], 0.0) : counts;
  if (weight.defined()) losses = losses * shares;
  if (const double smoothing = options.label_smoothing; smoothing > 0) {
    const Tensor log_q = log_softmax(where(unsqueeze(counts, axis), logits, 0.0), axis);
    const Tensor spread = where(counts, over_classes(log_q, weight, axis), 0.0);
    losses = losses * (1 - smoothing) - spread * (smoothing / static_cast<double>(logits.size(axis)));
  }
  if (options.reduction != Reduction::mean) return reduced(losses, options.reduction);
  const Tensor total = sum(shares).to(losses.dtype());  // the mean of nothing is NaN, but its gradient is zero
  return where(total == 0, NAN, sum(losses) / where(total == 0, 1.0, total));
}

}  // namespace

Tensor mse_loss(Tensor input, Tensor target, const LossOptions& options) {
  return elementwise_loss(op::mse_loss, input, target, options.reduction,
                          [](const Tensor& a, const Tensor& b) { return square(a - b); });
}

Tensor l1_loss(Tensor input, Tensor target, const LossOptions& options) {
  return elementwise_loss(op::l1_loss, input, target, options.reduction,
                          [](const Tensor& a, const Tensor& b) { return abs(a - b); });
}

Tensor binary_cross_entropy_with_logits(Tensor logits, Tensor target, const LossOptions& options) {
  return elementwise_loss(op::binary_cross_entropy_with_logits, logits, target, options.reduction, logit_loss);
}

Tensor cross_entropy(Tensor logits, const Tensor& labels, const CrossEntropyOptions& options) {
  const char* name = op::cross_entropy.name;
  const Array& given = array_of(logits, name);
  const std::size_t axis = given.rank() > 1 ? 1 : 0;
  if (given.rank() == 0 || given.shape()[axis] == 0) fail(name, "the logits ", given, " have no classes");
  const bool has_probabilities = is_floating(array_of(labels, name).dtype());
  if (has_probabilities && labels.shape() != given.shape()) {
    fail(name, "a floating target holds probabilities, and needs the shape of the logits ", given, ", but got ",
         array_of(labels), ". Labels must be integers: make them with DType::i64");
  }
  const Array label = has_probabilities ? Array() : index_array(name, labels);
  if (!has_probabilities && without_axis(given.shape(), axis) != label.shape()) {
    fail(name, "logits of ", given, " have their classes along axis ", axis, " and take labels of ",
         without_axis(given.shape(), axis), ", but got ", array_of(labels));
  }
  require_probability(name, "label_smoothing", options.label_smoothing);
  Tensor weight = options.weight;
  if (weight.defined() && weight.shape() != Shape{given.shape()[axis]})
    fail(name, "logits of ", given, " take a weight of [", given.shape()[axis], "], but got ", array_of(weight));
  if (has_probabilities || weight.defined() || options.label_smoothing > 0 ||
      options.reduction == Reduction::batchmean) {
    Tensor target = has_probabilities ? labels : wrap(label);
    const OpScope scope(op::cross_entropy, {&logits, has_probabilities ? &target : nullptr}, Inputs::as_given);
    const DType dtype = is_floating(scope.dtype()) ? scope.dtype() : default_dtype(), wide = compute_type(dtype);
    if (weight.defined()) weight = cast(weight, wide);
    if (has_probabilities) target = cast(target, wide);
    const auto composed = has_probabilities ? against_probabilities : against_labels;
    return composed(cast(logits, wide), target, weight, static_cast<std::int64_t>(axis), options).to(dtype);
  }
  const OpScope scope(op::cross_entropy, {&logits}, Inputs::real);

  // The kernel gives each item's loss, and whether it counts. One reduction then sums both.
  const DType wide = compute_type(scope.dtype());
  const Array both(with_axis(label.shape(), 0, 2), wide, logits.device());
  const Array losses = both.selected(0, 0);
  const Array counted = both.selected(0, 1);
  const Array rows = CrossEntropyBackward::classes_last(array_of(logits), axis);
  const Array statistics({2, label.numel()}, wide, logits.device());
  launch({name, kind::CrossEntropy{options.ignore_index}, wide, {&losses, &counted, &statistics}, {&rows, &label}});

  Tensor count;
  Array result = losses;
  if (options.reduction != Reduction::none) {
    const Array totals = reduce(ReduceOp::sum, both, (1U << both.rank()) - 2, wide);
    count = wrap(totals.selected(0, 1));
    const Array total = totals.selected(0, 0);
    result = Array({}, scope.dtype(), logits.device());
    map_into(
        result, MapOp::div, 0, wide,
        {.arrays = {&total, options.reduction == Reduction::mean ? &array_of(count) : nullptr}, .scalars = {0, 1}});
  }
  Tensor y = wrap(convert(result, scope.dtype()));
  if (Entry* entry = put_on_tape(y, name, {&logits, &labels})) {
    entry->save(logits);
    entry->save(wrap(label));
    entry->save(count);
    entry->save(wrap(statistics));
    entry->backward = CrossEntropyBackward{options.ignore_index, options.reduction, axis};
  }
  return y;
}

}  // namespace mantissa
