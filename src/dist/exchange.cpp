#include "exchange.h"

#include <algorithm>
#include <cmath>

#include "../amp/step/step.h"
#include "../autograd/ops/creation.h"
#include "../autograd/ops/ops.h"
#include "../optim/sharding.h"
#include "../tensor/kernels.h"

namespace mantissa::detail {
namespace {

constexpr std::size_t most_in_a_call = 256;  // arrays, which NCCL takes as one group

std::vector<const Array*> as_operands(std::span<const Array> arrays) {
  std::vector<const Array*> operands;
  operands.reserve(arrays.size());
  for (const Array& array : arrays) operands.push_back(&array);
  return operands;
}

void launch_collective(const kind::Collective& collective, std::span<const Array> arrays) {
  const std::vector<const Array*> operands = as_operands(arrays);
  launch({step_op, collective, DType::f32, operands, operands});
}

}  // namespace

Exchange::Exchange(Ranks& ranks, const Replica& replica, Plan plan)
    : ranks_(ranks), replica_(replica), plan_(std::move(plan)), is_taken_(replica.parameters.size()) {
  std::vector<std::size_t> order;
  std::int64_t total = 0;
  for (std::size_t p = is_taken_.size(); p-- > 0;) {
    if (plan_.turns[p] == 0) continue;
    order.push_back(p);
    total += replica.parameters[p].numel();
  }
  std::ranges::stable_sort(order, {}, [&](std::size_t p) { return plan_.turns[p]; });
  // A bucket should be large enough to hide a link's latency, and small enough to leave little for after backward.
  const std::int64_t enough = std::clamp<std::int64_t>(total / 16, 1 << 12, 1 << 22);
  std::int64_t values = enough;
  for (const std::size_t p : order) {
    if (values >= enough || buckets_.back().unit != unit_of(p)) {
      buckets_.push_back({{}, unit_of(p)});
      values = 0;
    }
    buckets_.back().parameters.push_back(p);
    values += replica.parameters[p].numel();
  }
}

std::int64_t Exchange::unit_of(std::size_t parameter) const {
  return replica_.shardings[parameter] ? replica_.shardings[parameter]->unit : Sharding::smallest_unit;
}

/// A new contiguous tensor of `factor` times the value. It is zeros if there is none, or if this rank counts for
/// nothing, since 0 times NaN would be NaN.
Tensor Exchange::weighed(const Tensor& value, const Tensor& factor, const Tensor& like, DType dtype) const {
  if (!value.defined() || (!recorder() && replica_.known_weight == 0))
    return zeros(like.shape(), dtype, replica_.device());
  const Array from = transfer(array_of(value), replica_.device()), by = convert(array_of(factor), dtype);
  const Array product(like.shape(), dtype, replica_.device());
  map_into(product, MapOp::mul, 0, dtype, {.arrays = {&from, &by}});
  return recorder() ? where(replica_.weight > 0, wrap(product), 0.0) : wrap(product);
}

void Exchange::take(std::size_t parameter, const Share& share) {
  const Bookkeeping bookkeeping;
  const Tensor& like = replica_.parameters[parameter];
  const DType wide = compute_type(like.dtype());
  Tensor& gradient = state_of(like).grad;
  const bool is_ready = !recorder() && replica_.known_weight == share.used && gradient.defined() &&
                        gradient.dtype() == wide && array_of(gradient).is_contiguous() && has_one_owner(gradient);
  if (plan_.turns[parameter] == 0) {
    gradient = {};
  } else if (!is_ready) {
    gradient = weighed(gradient, share.used == 1 ? replica_.weight : replica_.weight / share.used, like, wide);
  }
  is_taken_[parameter] = true;
  for (; next_bucket_ < buckets_.size(); ++next_bucket_) {
    const Bucket& bucket = buckets_[next_bucket_];
    if (!std::all_of(bucket.parameters.rbegin(), bucket.parameters.rend(), [&](std::size_t p) { return is_taken_[p]; }))
      return;
    std::vector<Tensor> gradients;
    gradients.reserve(bucket.parameters.size());
    for (const std::size_t p : bucket.parameters) gradients.push_back(state_of(replica_.parameters[p]).grad);
    start_bucket(bucket, gradients);
  }
}

/// Each with whether it is a pending statistic, or else has been written.
std::vector<std::pair<Tensor, bool>> Exchange::averaged_buffers() const {
  std::vector<std::pair<Tensor, bool>> buffers;
  for (std::size_t b = 0; b < replica_.buffers.size(); ++b) {
    if (plan_.pending[b] != 0) buffers.emplace_back(replica_.buffers[b], true);
    if (plan_.written[b] != 0) buffers.emplace_back(replica_.buffers[b], false);
  }
  return buffers;
}

/// Tables with a row for each rank: one of figures, and one of the generators' states if the plan has it.
std::vector<Tensor> Exchange::new_tables() const {
  const std::int64_t columns = step_counts + std::ssize(replica_.step_counts) + 3 * std::ranges::count(plan_.amaxes, 1);
  std::vector<Tensor> tables{zeros({ranks_.size, columns}, DType::f64, replica_.device())};
  if (plan_.flags[Plan::draws_on_device] != 0) tables.push_back(zeros({ranks_.size, 2}, DType::i64, replica_.device()));
  return tables;
}

Tensor Exchange::average(const Share& share, Gradients& gradients, Generators& generators) {
  const Bookkeeping bookkeeping;
  for (std::size_t p = is_taken_.size(); p-- > 0;) {
    if (!is_taken_[p]) take(p, share);
  }
  if (plan_.flags[Plan::has_loss] == 0) {
    gradients.loss = {};
    return {};
  }
  const Tensor part = replica_.weight / replica_.total_weight;
  Tensor unscale =
      1.0 / (share.scale.defined() ? replica_.total_weight * share.scale.to(replica_.device()) : replica_.total_weight);
  const std::vector<std::pair<Tensor, bool>> buffers = averaged_buffers();
  std::vector<Tensor> means;
  means.reserve(buffers.size());
  for (const auto& [buffer, is_pending] : buffers)
    means.push_back(weighed(is_pending ? share.statistics.value_of(buffer) : buffer, part, buffer, DType::f64));
  start(CollectiveOp::all_reduce, means);
  finish();

  const std::vector<Tensor> tables = new_tables();
  write_figures(tables[0][ranks_.rank], share, gradients, unscale);
  if (tables.size() > 1) tables[1][ranks_.rank].copy_(generators.own_state(replica_.device()));
  start(CollectiveOp::all_gather, tables);
  finish();
  read_figures(tables[0], gradients);
  if (tables.size() > 1) generators.level(tables[1]);

  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const auto& [buffer, is_pending] = buffers[i];
    const Tensor value =
        (is_floating(buffer.dtype()) ? means[i] : round(means[i])).to(buffer.dtype()).to(buffer.device());
    if (is_pending) {
      share.statistics.value_of(buffer) = value;
    } else {
      buffer.copy_(where((max(select(tables[0], 1, has_failed)) == 0).to(buffer.device()), value, buffer));
    }
  }
  return unscale;
}

/// Visits each of FP8's amaxes that the plan has, with its place in a row of figures.
template <class Visit>
void Exchange::for_each_amax(const Tensor& figures, const Visit& visit) const {
  std::int64_t column = step_counts + std::ssize(replica_.step_counts);
  for (std::size_t weight = 0; weight < plan_.amaxes.size(); ++weight) {
    if (plan_.amaxes[weight] == 0) continue;
    for (Tensor& amax : replica_.fp8->seen_amaxes(weight)) visit(amax, figures[column++]);
  }
}

void Exchange::write_figures(const Tensor& row, const Share& share, const Gradients& gradients,
                             const Tensor& unscale) const {
  const Device device = replica_.device();
  // A kernel's error stops this rank's update, so it has to stop those of the others too.
  const Tensor own_loss =
      weighed(gradients.loss, replica_.weight / (replica_.total_weight * share.used), unscale, DType::f64);
  const Tensor is_healthy = device_is_healthy(device);
  row[loss].copy_(is_healthy.defined() ? where(is_healthy, own_loss, NAN) : own_loss);
  if (gradients.saturated.defined()) row[saturated].copy_(gradients.saturated);

  // Each rank measures its own part of the gradients, whether or not it has the rest.
  std::vector<Array> parts;
  for (std::size_t p = 0; p < replica_.parameters.size(); ++p) {
    if (plan_.turns[p] == 0) continue;
    const Array& gradient = array_of(state_of(replica_.parameters[p]).grad);
    const Array part = Parts::of(gradient.numel(), ranks_.size, unit_of(p)).within(gradient, ranks_.rank);
    if (part.numel() > 0) parts.push_back(part);
  }
  if (!parts.empty()) row[norm].copy_(wrap(rescale(step_op, as_operands(parts), &array_of(unscale), false)));

  std::int64_t column = step_counts;
  for (const Tensor& count : replica_.step_counts) row[column++].copy_(count);
  if (column == row.numel()) return;
  const Tensor amaxes = slice(row, 0, column).fill_(-1);  // which stands for none
  for_each_amax(row, [](const Tensor& amax, const Tensor& place) {
    if (amax.defined()) place.copy_(amax);
  });
  amaxes.copy_(where(replica_.weight > 0, amaxes, -1.0));
}

void Exchange::read_figures(const Tensor& table, Gradients& gradients) const {
  const Tensor sums = sum(table, 0), largest = max(table, 0);
  gradients.loss = mantissa::clone(sums[loss]);
  if (replica_.fp8) gradients.saturated = mantissa::clone(sums[saturated]);
  const Array norms = contiguous(array_of(select(table, 1, norm)));
  if (!buckets_.empty()) gradients.norm = wrap(rescale(step_op, {&norms}, nullptr, false));

  const Tensor counts = slice(table, 1, step_counts, step_counts + std::ssize(replica_.step_counts));
  require(step_op, array_of(all(counts == counts[0]) || largest[has_failed] != 0),
          "the ranks' optimizers differ in their step counts");
  if (std::ranges::count(plan_.amaxes, 1) == 0) return;
  // An amax that is not finite leaves its history alone.
  for_each_amax(where(largest < 0, INFINITY, largest), [](Tensor& amax, const Tensor& agreed) { amax = agreed; });
}

void Exchange::gather_weights() {
  if (plan_.flags[Plan::has_loss] == 0) return;
  std::map<std::int64_t, std::vector<Tensor>> weights;  // by their unit
  for (std::size_t p = 0; p < replica_.parameters.size(); ++p) {
    const bool may_have_changed = plan_.turns[p] > 0 || !replica_.is_whole;  // a hook may add a gradient
    if (replica_.shardings[p] && may_have_changed) weights[unit_of(p)].push_back(replica_.parameters[p]);
  }
  for (const auto& [unit, list] : weights) start(CollectiveOp::all_gather, list, unit);
  finish();
}

void Exchange::make_up_for_failure() {
  const Bookkeeping bookkeeping;
  const Device device = replica_.device();
  calls_to_skip_ = ranks_.router->started;
  running_.push_back(array_of(replica_.weight));  // a call needs some operand
  finish();                                       // of those that the failed evaluation has started
  if (plan_.flags[Plan::has_loss] == 0) return;
  for (const Bucket& bucket : buckets_) {
    std::vector<Tensor> gradients;
    for (const std::size_t p : bucket.parameters) {
      const Tensor& parameter = replica_.parameters[p];
      gradients.push_back(zeros(parameter.shape(), compute_type(parameter.dtype()), device));
    }
    start_bucket(bucket, gradients);
    finish();  // so that a rank which has run out of memory needs room for only one
  }
  std::vector<Tensor> means;
  for (const auto& [buffer, is_pending] : averaged_buffers())
    means.push_back(zeros(buffer.shape(), DType::f64, device));
  start(CollectiveOp::all_reduce, means);
  const std::vector<Tensor> tables = new_tables();
  tables[0][ranks_.rank][loss].fill_(NAN);
  tables[0][ranks_.rank][has_failed].fill_(1);
  start(CollectiveOp::all_gather, tables);
  finish();
}

void Exchange::start_bucket(const Bucket& bucket, const std::vector<Tensor>& gradients) {
  start(scatters(plan_) ? CollectiveOp::reduce_scatter : CollectiveOp::all_reduce, gradients, bucket.unit);
}

void Exchange::start(CollectiveOp op, const std::vector<Tensor>& tensors, std::int64_t unit) {
  for (std::size_t first = 0; first < tensors.size(); first += most_in_a_call) {
    if (calls_++ < calls_to_skip_) continue;
    const std::size_t count = std::min(most_in_a_call, tensors.size() - first);
    for (const Tensor& tensor : std::span(tensors).subspan(first, count))
      running_.push_back(array_of(tensor).reshaped({tensor.numel()}));
    launch_collective({ranks_.router.get(), op, unit}, std::span(running_).last(count));
  }
  // The launch of a graph starts its collectives without passing the router.
  if (recorder()) recorder()->effect([router = ranks_.router, calls = calls_] { router->started = calls; });
}

void Exchange::finish() {
  if (!running_.empty()) launch_collective({.channel = ranks_.router.get(), .waits = true}, running_);
  running_.clear();
}

}  // namespace mantissa::detail
